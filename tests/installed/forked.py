"""Runs a script in a fork of a process that has imported torch and nothing of ours.

A new interpreter takes seconds to import torch and to end, and these tests start a hundred.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch"])


def _main(arguments, environment, folder, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    assert not [name for name in sys.modules if name.startswith(("kernels", "llm_kernels"))]
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    standard = Path(sysconfig.get_path("stdlib"))
    folders = (*environment["PYTHONPATH"].split(os.pathsep), standard, standard / "lib-dynload")
    sys.path[:], sys.argv[:] = map(str, folders), arguments
    runpy.run_path(arguments[0], run_name="__main__")


def run(arguments, environment, folder):
    """As `python -S` with a script and its arguments, or with `-c` and code."""
    with tempfile.TemporaryDirectory() as scratch:
        script, *outputs = (Path(scratch, name) for name in ("code.py", "stdout", "stderr"))
        if arguments[0] == "-c":
            script.write_text(arguments[1])
            arguments = [str(script), *arguments[2:]]
        process = _FORKS.Process(target=_main, args=(arguments, environment, folder, outputs))
        process.start()
        process.join()
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)
