"""The Ascend wheel on a host with no NPU and no CANN. `nox -s test-ascend-host` builds it."""

import json
import zipfile
from email import message_from_bytes

import pytest

from llm_kernels import __version__

from .host import DIST, python


def test_the_wheel_is_pure_and_needs_only_the_spec():
    with zipfile.ZipFile(DIST / f"kernels_ascend-{__version__}-py3-none-any.whl") as archive:
        metadata = archive.read(f"kernels_ascend-{__version__}.dist-info/METADATA")
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    needs = message_from_bytes(metadata).get_all("Requires-Dist")
    assert needs == [f"kernels-common=={__version__}"]
    assert b"interpret" not in code.lower()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The variables of a Python in which `kernels[ascend]` is installed."""
    prefix = tmp_path_factory.mktemp("prefix")
    ours = f"kernels[ascend]=={__version__}"  # transformers brings another package of that name
    wheels = ["--no-index", "--find-links", DIST, "--prefix", prefix, ours]
    done = python("-m", "pip", "install", *wheels, PYTHONPATH="")
    assert done.returncode == 0, done.stderr
    (folder,) = prefix.glob("lib/*/site-packages")
    return {"PYTHONPATH": str(folder), "ASCEND_HOME_PATH": ""}


def assert_names_the_causes(text):
    for cause in ("torch_npu is not installed", "CANN was not found", "no Ascend NPU is visible"):
        assert cause in text


def test_import_is_silent_and_a_call_explains_what_is_missing(site):
    code = """
import sys, torch, kernels
assert "triton" not in sys.modules
try:
    kernels.moe_sum(torch.ones(1, 1, 1))
except kernels.NoBackendError as error:
    print(error)
"""
    done = python("-c", code, **site)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("moe_sum: no backend serves")
    assert_names_the_causes(done.stdout)


def test_doctor_fails_and_says_why(site):
    done = python("-m", "llm_kernels", "doctor", "--json", **site)
    assert done.returncode == 1
    (backend,) = json.loads(done.stdout)["backends"]
    assert (backend["name"], backend["device_type"], backend["loaded"]) == ("ascend", "npu", False)
    assert "910B" in backend["details"]
    assert_names_the_causes(backend["reason"])
