"""Chooses the backend under test, and with it the tests that apply."""

import gc
import os

# Idle OpenMP threads spin by default, which makes small ops crawl when the cores are shared.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

import llm_kernels

MARKERS = {
    "large": "too much work for an emulated device",
    "huge": "passes 2^31 elements or bytes, and needs up to 10 GB of memory",
    "accelerator": "needs graphs, streams or a device to start; deselected on CPU tensors",
    "compile": "runs torch.compile or opcheck",
    "model": "downloads a model from the Hugging Face hub",
}


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        default="cpu",
        help="the backend to test, as llm_kernels.backends() names it (default: cpu), "
        "or 'reference' for LLM_KERNELS_FALLBACK=reference on CPU tensors",
    )
    parser.addoption(
        "--data-on-cpu",
        action="store_true",
        help="make the test data and run the reference on the CPU, even for a CUDA or ROCm device",
    )
    parser.addoption(
        "--in-order",
        action="store_true",
        help="the device runs a kernel's programs one by one, so calls are not repeated for races",
    )
    parser.addoption(
        "--shard",
        type=int,
        nargs=2,
        metavar=("I", "N"),
        help="of the chosen tests, run every Nth from number I on, counting from 0",
    )
    parser.addoption(
        "--thread-calls",
        type=int,
        default=10_000,
        help="the fewest calls that the test of threads makes once it is warm (default: 10000)",
    )
    parser.addoption(
        "--property-examples",
        type=int,
        help="how many examples each property test draws (default: a few, for a quick run)",
    )
    parser.addoption(
        "--property-seed",
        type=int,
        default=0,
        help="another seed gives the property tests other examples (default: 0)",
    )


def pytest_configure(config):
    # Imports make a million lasting objects, which each garbage collection would walk.
    gc.disable()
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def served_device_type(name):
    """The type of device whose calls go to the backend `name`, or None if there is none."""
    loaded = {found.name: found.device_type for found in llm_kernels.backends() if found.loaded}
    if os.environ.get("LLM_KERNELS_FALLBACK") == "reference" and "cpu" not in loaded.values():
        loaded["reference"] = "cpu"
    return loaded.get(name)


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    kept = list(items)
    if served_device_type(config.getoption("backend")) == "cpu":
        kept = [item for item in kept if not item.get_closest_marker("accelerator")]
    if shard := config.getoption("shard"):
        first, step = shard
        if not 0 <= first < step:
            raise pytest.UsageError(f"--shard I N needs 0 <= I < N, got {first} {step}")
        kept = kept[first::step]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_sessionfinish():
    gc.freeze()


@pytest.fixture(scope="session")
def device(pytestconfig):
    """The torch.device of the backend under test."""
    name = pytestconfig.getoption("backend")
    device_type = served_device_type(name)
    if device_type is None:
        pytest.fail(f"backend {name!r} is not loaded: {llm_kernels.backends()}", pytrace=False)
    return torch.empty(0, device=device_type).device
