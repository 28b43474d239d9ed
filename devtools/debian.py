"""Unpacks Debian's packages into the cache, and installs nothing.

They come from the testing release by default, since only that has a clang that knows gfx950 and an
ocloc that knows Battlemage. HIP 7 is only in experimental, from which apt takes nothing that is not
pinned.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from .environment import TOOLCHAINS, Environment, requirements

_RELEASES = ("forky", "experimental")
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def libraries(root: Path) -> Path:
    return root / "usr" / "lib" / "x86_64-linux-gnu"


def unpack(
    environment: Environment,
    root: Path,
    *packages: str,
    pins: str = "",
    releases: tuple[str, ...] = _RELEASES,
    architecture: str = "amd64",
) -> None:
    """Fills `root` with these packages and all that they depend on. `pins` are apt_preferences."""
    mirror = _mirror()
    if mirror is None:
        environment.session.error(
            f"Fetching {', '.join(packages)} needs a Debian host. Elsewhere, install the vendor's "
            "toolchain as docs/backends.md describes"
        )
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=root) as name:
        state = Path(name)
        for folder in ("lists/partial", "archives/partial", "parts"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        sources = (f"deb [signed-by={_KEYRING}] {mirror} {each} main\n" for each in releases)
        (state / "sources").write_text("".join(sources))
        (state / "pins").write_text(pins)
        settings = {
            "Dir::Cache": state,
            "Dir::State::Lists": state / "lists",
            "Dir::State::Status": state / "status",
            "Dir::Etc::SourceList": state / "sources",
            "Dir::Etc::SourceParts": state / "parts",
            "Dir::Etc::Preferences": state / "pins",
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",  # apt's own user may not enter the cache
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        environment.run(*apt, "update")
        environment.run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
        for archive in state.glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)


def make_runnable(environment: Environment, root: Path, *programs: Path) -> None:
    """Points programs at the C library in `root`, which may be newer than the host's."""
    folder = TOOLCHAINS / "patchelf"
    environment.install_into(folder, *requirements("patchelf"))
    patcher = environment.with_folder(folder)
    loader = libraries(root) / "ld-linux-x86-64.so.2"
    for program in {program.resolve() for program in programs}:
        # Unlike a RUNPATH, an RPATH also serves the libraries that those libraries load.
        search = f"{libraries(root)}:{program.parent.parent / 'lib'}"
        patcher.run(
            "patchelf", "--set-interpreter", loader, "--force-rpath", "--set-rpath", search, program
        )
    # A library's own RUNPATH would hide the program's.
    for pattern in ("libLLVM.so.*", "libclang-cpp.so.*"):
        for library in {path.resolve() for path in libraries(root).glob(pattern)}:
            patcher.run("patchelf", "--remove-rpath", library)


def _mirror() -> str | None:
    """The Debian archive that this machine's apt is set up to use."""
    if not (shutil.which("apt-get") and _KEYRING.exists()):
        return None
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    known = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()
    return next((address for address in known if address.endswith("/debian/")), None)
