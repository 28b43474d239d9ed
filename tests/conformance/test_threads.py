"""Many threads call every op at once, each on a stream of its own where the device has streams."""

import ctypes
import gc
import math
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from .compare import bits
from .graphs import synchronize
from .samples import SAMPLES, sample

THREADS = 8
# Two threads take each. On an accelerator, the last needs scratch memory in every op that has any.
HOST_TOKENS, DEVICE_TOKENS = (1, 3, 8, 40), (1, 24, 300, 2100)
# Bytes of growth that are no leak. With glibc, fragments move the resident size by up to 3 MB, and
# the threads' caches move the heap by up to 0.3 MB.
SLACK = {"device": 0, "resident": 2**24, "heap": 2**20}


class Job:
    """A call to repeat. Its checks stay on the device, so that no stream has to wait."""

    def __init__(self, rig, name, tokens):
        self.name, self.call = name, sample(rig, name, tokens)
        self.tensors = self.call.tensors(rig.device)
        results = self.call(self.call.tensors(rig.device))
        self.call.assert_agree(results, rig.reference(self.call))
        self.want = [bits(result) for result in results]
        self.wrong_bits = [torch.zeros_like(want) for want in self.want]

    def run(self):
        """On new tensors, so that a reference which the op keeps to one shows as growth."""
        results = self.call([tensor.clone() for tensor in self.tensors])
        for result, want, wrong_bits in zip(results, self.want, self.wrong_bits, strict=True):
            wrong_bits |= bits(result) ^ want


class HeapInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


def bytes_in_use(device):
    gc.collect()
    synchronize(device)
    if device.type != "cpu":
        return {"device": torch.get_device_module(device).memory_allocated()}
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # or pages that are free would count
    used = {"resident": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE}
    if hasattr(libc, "mallinfo2"):  # from glibc 2.33 on
        libc.mallinfo2.restype = HeapInfo
        heap = libc.mallinfo2()
        used["heap"] = heap.uordblks + heap.hblkhd
    return used


@pytest.mark.large
def test_eight_threads_get_right_results_and_memory_does_not_grow(rig, pytestconfig):
    api, on_host = torch.get_device_module(rig.device), rig.device.type == "cpu"
    token_counts = 2 * (HOST_TOKENS if on_host else DEVICE_TOKENS)
    jobs = [[Job(rig, name, tokens) for name in SAMPLES] for tokens in token_counts]
    streams = [api.Stream() for _ in range(THREADS)]
    rig.note("the threads' calls")
    synchronize(rig.device)
    start = threading.Barrier(THREADS)

    def work(thread, rounds):
        start.wait()
        with api.stream(streams[thread]):
            for job in jobs[thread] * rounds:
                job.run()

    used, calls = [], pytestconfig.getoption("thread_calls")
    with ExitStack() as stack:
        # A thread keeps its stream, since torch's products hold a workspace for each such pair.
        pools = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(THREADS)]
        for rounds in (3, math.ceil(calls / THREADS / len(SAMPLES))):  # the first fill the caches
            for done in [pool.submit(work, thread, rounds) for thread, pool in enumerate(pools)]:
                done.result()
            used.append(bytes_in_use(rig.device))

    wrong = [
        (job.name, tokens)
        for tokens, group in zip(token_counts, jobs, strict=True)
        for job in group
        if any(each.any() for each in job.wrong_bits)
    ]
    assert not wrong
    growth = {kind: used[1][kind] - before for kind, before in used[0].items()}
    print(f"growth in bytes: {growth}")
    assert all(growth[kind] <= SLACK[kind] for kind in growth), growth
