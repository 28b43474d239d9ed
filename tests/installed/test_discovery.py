"""Which backends load, and what a call says when none serves it."""

import json

import pytest

REPORT = """
    import json, sys, torch
    import llm_kernels as K

    try:
        result = K.moe_sum(torch.ones(1, 5, 1)).item()
    except K.NoBackendError as error:
        result = str(error)
    found = {found.name: found.loaded or found.reason for found in K.backends()}
    print(json.dumps([result, found, [name for name in sys.modules if name[:7] == "vendor_"]]))
"""

REASONS = {
    "bad_import": "its import failed with ModuleNotFoundError: No module named 'absent_runtime'",
    "bad_load": "its load failed with OSError: libabsent.so.1: cannot open shared object file",
    "bad_probe": "its probe failed with ZeroDivisionError",
    "exits": "its import failed with SystemExit: giving up",
    "future": "it was built for op spec",
    "no_device": "there is no such card; plug one in",
    "no_record": "its import failed with TypeError: vendor_no_record:backend is no kernels_common",
}


def report(host, **variables):
    """The result or error of a call, each backend's fate, and the backends that were imported."""
    return json.loads(host.output(REPORT, **variables))


def test_import_is_silent_and_light(host_with):
    code = """
        import sys, torch
        before = set(sys.modules)
        import llm_kernels.compat.sglang, llm_kernels.compat.vllm
        heavy = {"torch._dynamo", "torch._inductor", "sympy", "rich", "kernels"}
        assert not heavy & set(sys.modules) - before, heavy & set(sys.modules) - before
    """
    assert host_with("right", "kernels", *REASONS).output(code) == ""


def test_no_backend(host_with):
    error, found, _ = report(host_with())
    assert found == {}
    assert error.startswith("moe_sum: no backend serves tensors on cpu.\nNo backend is installed.")
    assert "pip install" in error
    assert "llm-kernels[cpu]" in error


def test_a_call_gives_each_backends_own_reason(host_with):
    error, found, _ = report(host_with(*REASONS, "elsewhere"))
    assert found.pop("elsewhere") is True
    assert "elsewhere: loaded, for xpu tensors" in error
    assert list(found) == sorted(REASONS)
    for name, reason in REASONS.items():
        assert found[name].startswith(reason)
        assert f"{name}: {found[name]}" in error


def test_broken_backends_do_not_block_a_working_one(host_with):
    result, found, _ = report(host_with(*REASONS, "right"))
    assert result == 5
    assert [name for name, fate in found.items() if fate is True] == ["right"]


def test_a_failed_load_leaves_no_kernel(host_with):
    assert "no backend serves" in report(host_with("half_loaded"))[0]
    assert report(host_with("half_loaded", "right"))[0] == 5


def test_a_device_that_the_backend_has_no_code_for_is_unserved(host_with):
    assert "no backend serves tensors on cpu.\nthere is no code" in report(host_with("old_card"))[0]
    fallback = {"LLM_KERNELS_FALLBACK": "reference", "PYTHONWARNINGS": "ignore"}
    assert report(host_with("old_card"), **fallback)[0] == 5
    assert report(host_with("other_card"), **fallback)[0] == 1


@pytest.mark.parametrize("path_order", [("alpha", "beta"), ("beta", "alpha")])
def test_of_two_for_one_device_type_the_first_by_name_loads(host_with, path_order):
    result, found, _ = report(host_with(*path_order, "elsewhere"))
    assert (result, found["alpha"], found["elsewhere"]) == (1, True, True)
    assert found["beta"].startswith("alpha already serves cpu tensors")


def test_the_variable_restricts_the_choice(host_with):
    host = host_with("alpha", "beta", "elsewhere")
    result, found, imported = report(host, LLM_KERNELS_BACKEND="elsewhere, beta")
    assert result == 2
    assert found["alpha"] == "LLM_KERNELS_BACKEND leaves it out"
    assert imported == ["vendor_beta", "vendor_elsewhere"]


@pytest.mark.parametrize(
    ("variable", "value", "messages"),
    [
        ("BACKEND", "alpha,no_device", ["'no_device', which is unusable", "plug one in"]),
        ("BACKEND", "gamma", ["NoBackendError", "'gamma', which is not installed"]),
        ("FALLBACK", "cpu", ["LLM_KERNELS_FALLBACK must be unset or reference, got 'cpu'"]),
        ("PDL", "off", ["LLM_KERNELS_PDL must be unset or 0 or 1, got 'off'"]),
        ("TUNED", "off", ["LLM_KERNELS_TUNED must be unset or 0 or 1"]),
        ("BATCH_INVARIANT", "on", ["LLM_KERNELS_BATCH_INVARIANT must be unset or 0 or 1"]),
        ("CHECK", "yes", ["LLM_KERNELS_CHECK must be unset or 0 or 1, got 'yes'"]),
    ],
)
def test_a_setting_that_cannot_be_met_fails_the_import(host_with, variable, value, messages):
    variables = {f"LLM_KERNELS_{variable}": value}
    done = host_with("alpha", "no_device").run("import llm_kernels", **variables)
    assert done.returncode == 1
    for message in messages:
        assert message in done.stderr


def test_the_fallback_checks_arguments_and_warns_once(host_with):
    code = """
        import pytest, torch, llm_kernels as K

        with pytest.warns(RuntimeWarning, match="LLM_KERNELS_FALLBACK=reference") as caught:
            assert K.moe_sum(torch.ones(1, 5, 1)).item() == 5
            assert K.topk_softmax(torch.eye(3), 1)[1].tolist() == [[0], [1], [2]]
        assert len(caught) == 1
        with pytest.raises(RuntimeError, match="moe_sum: out must have shape"):
            K.moe_sum(torch.ones(1, 5, 1), out=torch.ones(2, 1))
    """
    host_with("no_device").output(code, LLM_KERNELS_FALLBACK="reference")


def test_the_fallback_never_displaces_a_backend(host_with):
    assert report(host_with("beta"), LLM_KERNELS_FALLBACK="reference")[0] == 2


@pytest.mark.compile
def test_the_backend_chooses_the_fp8_format(host_with):
    code = """
        import torch, llm_kernels as K

        traced = torch.compile(K.scaled_fp8_quant, fullgraph=True, dynamic=True, backend="eager")
        for function in (traced, K.scaled_fp8_quant):
            codes, scale = function(torch.full((2, 3), 448.0))
            print(codes.dtype, scale.item())
    """
    assert host_with("right").output(code) == "torch.float8_e4m3fnuz 2.0\n" * 2


@pytest.mark.compile
def test_checked_mode_survives_compilation(host_with):
    code = r"""
        import pytest, torch
        from llm_kernels.compat import vllm as ops

        def shrink(x, indices):
            out = x.new_empty(len(x), 1)
            ops.bgmv_shrink(x, torch.ones(2, 1, 4), out, indices)
            return out

        traced = torch.compile(shrink, fullgraph=True, dynamic=True, backend="aot_eager")
        for function in (shrink, traced):
            assert function(torch.ones(2, 4), torch.tensor([1, -1])).tolist() == [[4], [0]]
            with pytest.raises(RuntimeError, match=r"bgmv_shrink: indices\[1\] must .* got 2"):
                function(torch.ones(3, 4), torch.tensor([0, 2, 3]))
    """
    host_with("right").output(code, LLM_KERNELS_CHECK="1")
