"""accelerate() on models without adapters."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

from llm_kernels.integrations import accelerate

from .tiny import LAYERS, OurCalls, assert_same, attention_calls, base_model, left, logits, prompts

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "options", "gate"),
    [
        ("Llama", {}, "silu"),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}, "gelu"),
        ("Llama", {"attn_implementation": "eager", "hidden_act": "gelu_pytorch_tanh"}, "gelu"),
        ("Mistral", {"sliding_window": 3}, "silu"),
        ("Qwen2", {"rope_parameters": YARN}, "silu"),
        ("Qwen3", {"head_dim": 32}, "silu"),
    ],
)
def test_a_family_gives_the_same_results(device, family, options, gate):
    model = base_model(device, family, **options)

    def results():
        steps = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**prompts(device), **steps).logits

    want = logits(model), results()
    assert left(accelerate(model)) == {}
    with OurCalls() as calls:
        assert_same(logits(model), want[0])
    norms = (4 if family == "Qwen3" else 2) * LAYERS + 1
    assert calls.pop("paged_attention", 0) == attention_calls(device)
    assert calls == {"rms_norm": norms, "rotary_embedding": LAYERS, f"{gate}_and_mul": LAYERS}
    assert_same(results(), want[1])


def test_only_that_model_changes_and_only_until_undo(device):
    model, other = base_model(device), base_model(device)
    want = logits(model)
    accelerate(model)
    report = accelerate(model)
    assert report.replaced["model.layers.1.mlp"] == "activation"
    counts = "2 x rotary, 2 x activation, 5 x norm, 1 x rotary table"
    assert str(report).startswith(f"Replaced: {counts}")
    with OurCalls() as calls:
        assert torch.equal(logits(other), want)
        report.undo()
        assert torch.equal(logits(model), want)
    assert not calls
    assert report.replaced == {}


def test_the_report_says_what_is_left_and_why(device):
    model = base_model(device, hidden_act="relu")
    theirs = model.model.norm.forward = lambda x: x
    want = logits(model)
    report = accelerate(model)
    assert left(report) == {
        "model.layers.0.mlp": "there is no op for ReLU",
        "model.layers.1.mlp": "there is no op for ReLU",
        "model.norm": "something else has replaced its forward",
    }
    assert "Left model.layers.0.mlp and 1 more: there is no op for ReLU" in str(report)
    assert_same(logits(model), want)
    report.undo()
    assert model.model.norm.forward is theirs


def test_another_family_is_left_alone(device):
    with pytest.warns(UserWarning, match="nothing in GemmaForCausalLM: .*GemmaMLP is not one of"):
        report = accelerate(base_model(device, "Gemma"))
    assert report.replaced == {}
    assert "GemmaRMSNorm is not one of" in report.left["model.norm"]


def test_only_replacing_nothing_warns(device):
    model = base_model(device, hidden_act="relu")
    with pytest.warns(UserWarning, match="nothing in Linear: it has no module") as caught:
        accelerate(model.lm_head)
        accelerate(model)
        accelerate(model)
    assert [warning.filename for warning in caught] == [__file__]


def test_hooks_on_projections_still_run_and_keep_what_they_saw(device):
    model, seen = base_model(device), []
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *call: seen.append(call[2]))
    want = logits(model)
    accelerate(model)
    assert_same(logits(model), want)
    assert_same(seen[1], seen[0])


def test_training_autocast_and_fp64_run_the_models_own_code(device):
    def results(model):
        model(**prompts(device)).logits.sum().backward()
        with torch.autocast(device.type, torch.bfloat16):
            cast = logits(model)
        return model.model.norm.weight.grad.clone(), cast, logits(model.double())

    model = base_model(device)
    accelerate(model)
    with OurCalls() as calls:
        assert_same(results(model), results(base_model(device)))
    assert not calls


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(device, clone):
    model = base_model(device)
    accelerate(model)
    twin, want = clone(model), logits(model)
    for weight in model.parameters():
        weight.detach().zero_()
    assert_same(logits(twin), want)


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        accelerate("gpt2")


def test_the_clients_are_optional():
    code = """if True:
        import sys
        sys.modules.update(transformers=None, peft=None, vllm=None)
        import torch
        from llm_kernels.integrations import accelerate
        print(accelerate(torch.nn.Linear(1, 1)))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Replaced: nothing\n"
