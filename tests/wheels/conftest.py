import os

import pytest

pytest.register_assert_rewrite(f"{__package__}.venvs")

from . import venvs  # noqa: E402


@pytest.fixture(scope="session")
def _original():
    with venvs.with_torch(os.environ["INSTALLS_TORCH"]) as venv:
        yield venv


@pytest.fixture
def venv(_original):
    """A clean environment, with torch and rich."""
    with _original.copy() as venv:
        yield venv
