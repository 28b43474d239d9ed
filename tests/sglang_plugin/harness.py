"""Runs SGLang's whole engine in a fork, and counts the calls that reach our registered ops."""

import json
import logging
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pytest
import sglang.srt.models.registry  # noqa: F401  Every fork would import the models anew.
import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.model_executor.model_runner import ModelRunner
from torch.utils._python_dispatch import TorchDispatchMode

from . import stand_ins


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "llm_kernels":
            self.counts[op._opname] += 1
        return op(*args, **(kwargs or {}))


@contextmanager
def calls(**expected):
    """The block calls exactly these ops of ours, this often."""
    with Counting() as mode:
        yield
    assert mode.counts == expected, mode.counts


class Run(NamedTuple):
    result: Any
    steps: list[dict[str, int]]  # the calls of our ops in each forward pass
    draws: int
    log: list[str]


def run_engine(work, *, plugin, **settings):
    """Calls `work(engine)`. The plugin finds a Hopper, and stock SGLang runs on torch alone."""
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
    ):
        log, counts = Path(folder, "log"), Path(folder, "counts")
        counts.touch()
        result = pool.submit(_serve, work, plugin, settings, log, counts).result()
        records = [json.loads(line) for line in counts.read_text().splitlines()]
        steps = [ops for method, ops in records if method == "forward"]
        draws = sum(ops.get("sample", 0) for _, ops in records)
        return Run(result, steps, draws, log.read_text().splitlines())


def _serve(work, plugin, settings, log, counts):
    patch = pytest.MonkeyPatch()
    multiprocessing.set_start_method("fork", force=True)  # a new process would import for long
    patch.setattr(multiprocessing, "set_start_method", lambda *args, **kwargs: None)
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * settings.get("tp_size", 1))
    if plugin:
        os.environ["SGLANG_PLUGINS"] = "llm_kernels"
        stand_ins.pose_as_hopper(patch)
        _decode_as_in_graphs(patch)
    else:
        settings = dict(attention_backend="torch_native", lora_backend="torch_native") | settings
    for method in ("forward", "sample"):
        patch.setattr(ModelRunner, method, _counted(getattr(ModelRunner, method), method, counts))
    logging.getLogger("sglang.llm_kernels").addHandler(logging.FileHandler(log))
    small = dict(max_total_tokens=1024, max_running_requests=8, context_length=128, random_seed=0)
    bare = dict(device="cpu", skip_tokenizer_init=True, log_level="warning", sleep_on_idle=True)
    engine = Engine(**small | bare | settings)
    try:
        return work(engine)
    finally:
        engine.shutdown()


def _counted(method, name, path):
    def call(*args, **kwargs):
        with Counting() as mode:
            result = method(*args, **kwargs)
        with path.open("a") as file:
            file.write(json.dumps([name, mode.counts]) + "\n")
        return result

    return call


def _decode_as_in_graphs(patch):
    """Decodes get the page tables of a graph: as wide as any context, and stale past its end."""
    eager, captured = FlashAttentionBackend.init_forward_metadata, set()

    def prepare(backend, batch):
        if not batch.forward_mode.is_decode():
            return eager(backend, batch)
        if not captured:
            backend.init_cuda_graph_state(8, 8)
        if batch.batch_size not in captured:
            backend.init_forward_metadata_out_graph(batch, in_capture=True)
            captured.add(batch.batch_size)
        return backend.init_forward_metadata_out_graph(batch)

    patch.setattr(FlashAttentionBackend, "init_forward_metadata", prepare)


def assert_near(got, exact, share):
    """The error is at most this share of the result, in the root of the mean square."""
    assert got.shape == exact.shape
    assert torch.dist(got.float(), exact.float()) <= share * exact.float().norm()
