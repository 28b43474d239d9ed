"""Backends that lack ops or decline calls, and one written for the first release."""

import json
import re

from . import sites


def test_a_released_backend_serves_its_ops_and_composites_the_later_ones(host_with):
    code = """
        import torch, llm_kernels as K
        from vendor_released import CALLS

        x, weight = torch.tensor([[3.0, -3.0]]).half(), torch.tensor([1.0, 2.0])
        assert K.rms_norm(x, weight.half(), 0.0).tolist() == [[1, -2]]
        assert K.rms_norm(x, weight.half(), 0.0, weight_offset=1.0).tolist() == [[2, -3]]
        assert K.rms_norm(x, weight, 0.0).tolist() == [[1, -2]]
        K.silu_and_mul_fp8_quant(x, 1)
        print(*CALLS)
    """
    assert host_with("released").output(code) == "rms_norm silu_and_mul per_group_fp8_quant\n"


def test_the_first_tier_that_accepts_serves(host_with):
    code = """
        import pytest, torch, llm_kernels as K
        from vendor_tiered import CALLS

        for tokens in (1, 2, 3, 4):
            CALLS.clear()
            assert K.moe_sum(torch.ones(tokens, 5, 1)).tolist() == [[5]] * tokens
            assert CALLS == ["tuned", "native", "composite"][:tokens]

        def lora(function, tokens, rank=4):
            x, out = torch.ones(tokens, 4), torch.zeros(tokens, rank)
            function(x, torch.ones(1, 4, 4), out, torch.zeros(tokens, dtype=torch.int32))
            return out.sum().item()

        assert lora(K.bgmv_shrink, 1) == 16
        with pytest.raises(K.NoBackendError, match="valid, but the tiered backend declined this"):
            lora(K.bgmv_shrink, 2)
        with pytest.raises(K.NoBackendError, match="^bgmv_expand: .* has no kernel for this op"):
            lora(K.bgmv_expand, 1)
        with pytest.raises(RuntimeError, match="bgmv_shrink: out must have shape") as caught:
            lora(K.bgmv_shrink, 2, rank=3)
        assert caught.type is RuntimeError
    """
    host_with("tiered").output(code)


def test_the_command_names_the_tiers(host_with):
    host = host_with("tiered")
    (backend,) = json.loads(sites.output_of(host.command("doctor", "--json")))["backends"]
    names = "moe_sum", "bgmv_shrink", "rms_norm", "add_lora"
    tiers = [backend["tiers"][name] for name in names]
    assert tiers == [["tuned", "native", "composite"], ["tuned"], ["composite"], []]
    text = sites.output_of(host.command("check", "--op", "add_lora", "--op", "moe_sum"))
    assert re.search(r"\n  tuned: (bgmv_shrink, moe_sum|moe_sum, bgmv_shrink)\n", text)
    assert "\nadd_lora                      not served\n" in text
