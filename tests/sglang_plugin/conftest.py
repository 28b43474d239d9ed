"""The official SGLang package on the CPU. Expected results come from its PyTorch paths."""

import os

import pytest
import torch

from llm_kernels.integrations._sglang import routing

from . import stand_ins

os.environ.pop("SGLANG_PLUGINS", None)
os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork


@pytest.fixture(autouse=True)
def fresh(device, monkeypatch):
    stand_ins.drop_pinning(monkeypatch)
    routing.report_run.cache_clear()
    routing.report_left.cache_clear()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def arguments():
    """SGLang's default settings, in force as in a scheduler."""
    from sglang.srt.runtime_context import get_context

    with get_context().override_server_args() as published:
        yield published


@pytest.fixture
def log(caplog):
    """Returns a function that gives the plugin's lines so far."""
    return lambda: [each.getMessage() for each in caplog.records if each.name == routing.LOG.name]
