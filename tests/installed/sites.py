"""Installs distributions into folders, and runs Python with only chosen folders in sight."""

import os
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

from . import forked

ROOT = Path(__file__).resolve().parents[2]
SOURCES = {"kernels-common": ROOT / "common"} | {
    path.parent.name: path.parent for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
PURE = ("kernels-common", "llm-kernels", "kernels")


def pip(command, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "pip", command, "--no-index", *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheels(folder, *sources):
    pip("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder, *sources)
    return {wheel.name.partition("-")[0].replace("_", "-"): wheel for wheel in folder.glob("*.whl")}


def install(folder, *wheels):
    pip("install", "--no-deps", "--no-compile", "--target", folder, *wheels)
    return folder


def write_wheel(folder, module, version, source, entry_points=""):
    """A third party's distribution of one module."""
    info = f"{module}-{version}.dist-info"
    files = {
        f"{module}.py": textwrap.dedent(source),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {module}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": entry_points,
        f"{info}/RECORD": "",
    }
    path = folder / f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return path


def copy_sources(root, *folders):
    """Another session may be writing bytecode there, under a name that it soon drops."""
    for folder in folders:
        fleeting = shutil.ignore_patterns("*.pyc.*")
        shutil.copytree(ROOT / folder, root / folder, symlinks=True, ignore=fleeting)


def commit_sources(repository):
    """Makes a git repository of the packages as they are in the working tree."""
    copy_sources(repository, "common", "packages")
    shutil.copy(ROOT / ".gitignore", repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        subprocess.run([*git, *command], cwd=repository, check=True, capture_output=True)
    return repository


def link_dependencies(folder):
    """Fills `folder` with links to this environment's packages, but for ours and any `kernels`."""
    for site in map(Path, sys.path):
        for entry in site.iterdir() if any(site.glob("*.dist-info")) else ():
            link = folder / entry.name
            if not entry.name.startswith(("kernels", "llm_kernels")) and not link.exists():
                link.symlink_to(entry)
    return folder


def python(folders, *arguments, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLM_KERNELS_")}
    environment = inherited | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | variables
    arguments = list(map(str, arguments))
    # An interpreter reads `-m` and its own variables only as it starts.
    if arguments[0] != "-m" and all(name.startswith("LLM_KERNELS_") for name in variables):
        return forked.run(arguments, environment, folders[0])
    command = [sys.executable, "-S", *arguments]
    return subprocess.run(command, env=environment, cwd=folders[0], capture_output=True, text=True)


def output_of(done):
    """What a process printed, which must have succeeded with nothing on stderr."""
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout
