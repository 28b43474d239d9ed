"""Runs a test's function in a new interpreter, for what is settled at import."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run_fresh(function, *arguments, **environment):
    """Calls a module's function with its arguments as strings, and returns its JSON result."""
    call = f"m.{function.__name__}(*sys.argv[1:])"
    code = f"import json, sys, {function.__module__} as m; print(json.dumps({call}))"
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    print(done.stderr, file=sys.stderr)
    assert done.returncode == 0
    return json.loads(done.stdout.splitlines()[-1])
