"""What is settled at import: checked mode, and that importing starts no device."""

import multiprocessing
import os
import re
import subprocess
import sys

import pytest
import torch
from fresh import run_fresh

import llm_kernels as K
from kernels_common import ALL_OPS
from kernels_common._signature import Values

from .compare import assert_all_same_bits
from .rig import Rig
from .samples import SAMPLES, sample

# The sample, which of its tensors gets the value, and the value. -7 is wrong in every one.
BAD_ENTRIES = [
    *((op.name, p.name, -7) for op in ALL_OPS.values() for p in op.parameters if p.marked(Values)),
    ("rotary_embedding", "positions", 100),
    ("rotary_embedding-gptj", "positions", -1),
    ("mrope", "positions", 100),
    ("moe_align_block_size", "topk_ids", 64),
    ("moe_align_block_size", "topk_ids", 2**32 + 1),
    ("moe_align_block_size", "expert_map", 64),
    ("moe_route", "expert_map", 64),
    ("moe_sum", "topk_ids", 64),
    ("moe_sum", "topk_ids", -2),
    ("int4_linear", "order", 96),
    ("moe_experts", "topk_ids", 7),
    ("moe_experts-bare", "topk_ids", 4),
    ("moe_experts", "expert_map", 4),
    ("moe_experts", "lora_indices", 2),
    ("bgmv_shrink", "indices", 3),
    ("bgmv_expand", "indices", -2),
    ("sgmv_shrink", "indices", 2**32),
    ("sgmv_expand", "indices", 3),
    ("sgmv_expand", "seq_lens", 2**63 - 1),
    ("add_lora-by_token", "indices", 3),
    ("add_lora", "seq_lens", 77),
]


def errors_for_bad_entries(device):
    rig, errors = Rig(torch.device(device), seed=0), []
    for name, argument, value in BAD_ENTRIES:
        call = sample(rig, name, 6, index_type=torch.int64)
        tensors = call.tensors(rig.device)
        named = call.named(tensors)
        if argument == "block_table":  # only the entries within a sequence's length are checked
            named["seq_lens"][0] = 4 * named["key_cache"].shape[1]
        named[argument].view(-1)[3:5] = torch.tensor([value, -99])
        with pytest.raises(RuntimeError) as caught:
            call(tensors)
        assert_all_same_bits(call.written(tensors), call.written(call.tensors(rig.device)))
        errors.append(str(caught.value))

    # Good calls still work, among them those with -1 for none.
    for name in SAMPLES:
        call = sample(rig, name, 6)
        call.assert_agree(call(call.tensors(rig.device)), rig.reference(call))
    return errors


@pytest.mark.large
def test_checked_mode_names_the_first_bad_entry_and_writes_nothing(device):
    errors = run_fresh(errors_for_bad_entries, device, LLM_KERNELS_CHECK="1")
    for error, (_, argument, value) in zip(errors, BAD_ENTRIES, strict=True):
        assert re.fullmatch(rf"\w+: {argument}\[(3|0, 3|1, 1)\] must .*, got {value}", error)


def add_up(device):
    assert K.moe_sum(torch.ones(1, 3, 2, device=device)).tolist() == [[3, 3]]


def exit_code_of_a_forked_worker(device):
    K.backends()
    worker = multiprocessing.get_context("fork").Process(target=add_up, args=[device])
    worker.start()
    worker.join()
    return worker.exitcode


@pytest.mark.accelerator
def test_a_worker_forked_after_import_can_use_the_device(device):
    assert run_fresh(exit_code_of_a_forked_worker, device) == 0


@pytest.mark.large
def test_a_bad_setting_of_the_backend_fails_the_import(pytestconfig):
    backend = pytestconfig.getoption("backend")
    variable = {"cpu": "LLM_KERNELS_CPU_ISA", "cuda": "LLM_KERNELS_CUDA_ARCH"}.get(
        backend, "LLM_KERNELS_PDL"
    )
    environment = {**os.environ, variable: "70"}
    for arguments in (["-c", "import llm_kernels"], ["-m", "llm_kernels", "doctor"]):
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 1
        assert re.search(f"(Error|fails): {variable} ", done.stdout + done.stderr)
        assert ("Traceback" in done.stderr) == (arguments[0] == "-c")
