"""Virtual environments outside the checkout, which start with nothing but pip and torch."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kernels_common import ALL_OPS
from llm_kernels import __version__

from .host import DIST, ROOT

# What the packages need from PyPI. With it in place, pip has no cause to look there for ours.
DEPENDENCIES = ("rich",)
BUILD_TOOLS = ("scikit-build-core", "cmake", "ninja")
FROM_DIST = ("--no-index", "--find-links", DIST)


class Venv:
    def __init__(self, folder, python):
        self.folder, self.python = Path(folder), python
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
        (self.site,) = self.folder.glob("lib/python*/site-packages")

    def run(self, *command, status=0, **variables):
        """Returns what a program printed, which must exit with `status`."""
        dropped = ("PYTHON", "LLM_KERNELS_")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        outside = (entry for entry in os.get_exec_path() if not Path(entry).is_relative_to(ROOT))
        path = os.pathsep.join([str(self.folder / "bin"), *outside])
        done = subprocess.run(
            command,
            env=inherited | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""} | variables,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def pip(self, *arguments, **options):
        return self.run("python", "-m", "pip", *arguments, **options)

    def version_of(self, package):
        code = f"from importlib import metadata; print(metadata.version({package!r}))"
        return self.run("python", "-c", code).strip()

    def check(self):
        """`pip check` is clean, and every op agrees with its reference on the CPU backend."""
        self.pip("check")
        report = self.run("llm-kernels", "check")
        assert "\ncpu backend on cpu" in report
        assert f"All {len(ALL_OPS)} ops agree." in report
        return report

    @contextmanager
    def copy(self):
        """Another with the same packages. pip never writes into a file, so hard links serve."""
        with TemporaryDirectory() as folder:
            other = Venv(folder, self.python)
            shutil.copytree(self.site, other.site, copy_function=os.link, dirs_exist_ok=True)
            for script in self.folder.glob("bin/pip*"):
                text = script.read_text().replace(str(self.folder), folder)
                (other.folder / "bin" / script.name).write_text(text)
                shutil.copymode(script, other.folder / "bin" / script.name)
            yield other


@contextmanager
def with_torch(torch, python=sys.executable):
    with TemporaryDirectory() as folder:
        venv = Venv(folder, python)
        venv.run("python", "-m", "ensurepip", "--default-pip")
        venv.pip("install", "--no-compile", torch, *DEPENDENCIES)
        venv.run("python", "-c", "import torch")  # compiles what the copies will import
        yield venv


def sdists(*packages):
    return [DIST / f"{package.replace('-', '_')}-{__version__}.tar.gz" for package in packages]
