"""Installs compilers from conda-forge into the cache."""

import shutil
from pathlib import Path

from .environment import Environment


def create(environment: Environment, prefix: Path, *packages: str) -> None:
    """Fills `prefix` with these packages and all that they depend on."""
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        environment.session.error(
            f"Fetching {packages[0]} needs micromamba, mamba or conda. Install one of them, or the "
            "vendor's toolchain as docs/backends.md describes"
        )
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    environment.run(installer, "create", "-yq", "--prefix", prefix, *channel, *packages)
