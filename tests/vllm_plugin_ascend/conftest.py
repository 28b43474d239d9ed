"""The official vLLM and vllm-ascend packages, on CPU tensors. `nox -s test-vllm-ascend` runs this.

The NPU's own libraries are mocks, and the platform calls its device `cpu`. All else is their code.
"""

import os
import sys
from importlib import abc, machinery, metadata
from unittest import mock

import pytest
import torch

# Two that need CANN, and vLLM's parser of chats, which needs its server's dependencies.
MOCKED = ("torch_npu", "fla_npu", "vllm.renderers.chat_utils")


class Mocks(abc.MetaPathFinder, abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in MOCKED):
            return machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Mocks())
torch.npu = mock.MagicMock(**{"is_current_stream_capturing.return_value": False})
os.environ |= {"VLLM_PLUGINS": "ascend,llm_kernels", "VLLM_NO_USAGE_STATS": "1"}


@pytest.fixture(scope="session", autouse=True)
def start_up(device):
    """Starts as a worker does: our plugin loads, and then vllm-ascend registers its layers."""
    from vllm import plugins
    from vllm.platforms import current_platform
    from vllm.utils import torch_utils

    assert metadata.version("vllm-ascend") == os.environ["ASCEND_HOST_VLLM_ASCEND"]
    assert type(current_platform).__name__ == "NPUPlatform"
    type(current_platform).device_type = device.type
    torch_utils.PIN_MEMORY = False
    before = set(sys.modules)
    plugins.load_general_plugins()
    imported = set(sys.modules) - before

    import vllm.lora.utils  # noqa: F401  (the model runner would)
    import vllm_ascend.ops  # noqa: F401
    from vllm_ascend.utils import register_ascend_customop

    register_ascend_customop()
    return imported
