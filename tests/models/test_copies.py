"""Whatever is saved, copied or pickled after accelerate() is what the stock model gives."""

import copy
import functools
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch

from llm_kernels.integrations import _banks, _peft, accelerate

from . import tiny
from .tiny import LAYERS, NAMES, OurCalls, assert_same, logits


@pytest.fixture(params=["accelerated", "undone"])
def twins(request, device):
    """Ours and stock, each after a mixed batch."""
    ours, stock = (tiny.peft_model(device, family="Qwen3") for _ in range(2))
    acceleration = accelerate(ours)
    with torch.inference_mode(), OurCalls() as calls:
        assert_same(logits(ours, adapter_names=NAMES), logits(stock, adapter_names=NAMES))
    assert calls["add_lora"] == 8 * LAYERS
    if request.param == "undone":
        acceleration.undo()
    return ours, stock


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def layer(model):
    return model.get_base_model().model.layers[0]


PARTS = {
    "model": lambda model: model,
    "state": lambda model: model.state_dict(),
    "tuner": lambda model: model.base_model,
    "attention": lambda model: layer(model).self_attn,
    "mlp": lambda model: layer(model).mlp,
    "norm": lambda model: layer(model).input_layernorm,
    "rotary": lambda model: model.get_base_model().model.rotary_emb,
    "method": lambda model: layer(model).mlp.forward,
    "lora": lambda model: layer(model).self_attn.q_proj,
    "parameter": lambda model: layer(model).self_attn.q_proj.lora_A["qv"].weight,
    "data": lambda model: layer(model).self_attn.q_proj.lora_B["all"].weight.data,
    "merged": lambda model: model.merge_and_unload(adapter_names=["odd"]),
    "unloaded": lambda model: model.unload(),
}


@pytest.mark.parametrize("part", PARTS)
def test_a_part_is_saved_and_copied_to_the_same_bytes(twins, part):
    ours, stock = map(PARTS[part], twins)
    assert saved(ours) == saved(stock)
    assert saved(copy.deepcopy(ours)) == saved(copy.deepcopy(stock))
    assert saved(copy.copy(ours)) == saved(copy.copy(stock))
    assert saved(pickle.loads(pickle.dumps(ours))) == saved(pickle.loads(pickle.dumps(stock)))


@pytest.mark.parametrize("selected", [None, ["qv"]])
@pytest.mark.parametrize("safe", [True, False])
def test_the_files_are_the_same(twins, tmp_path, safe, selected):
    def files(model, folder):
        model.save_pretrained(folder, safe_serialization=safe, selected_adapters=selected)
        safetensors.torch.save_model(model, folder / "whole.safetensors")
        paths = filter(lambda path: path.is_file(), folder.rglob("*"))
        return {path.relative_to(folder): path.read_bytes() for path in paths}

    assert files(twins[0], tmp_path / "ours") == files(twins[1], tmp_path / "stock")


def test_a_copy_is_stock_and_keeps_nothing_of_the_original_alive(device):
    model = tiny.peft_model(device)
    want = logits(model, adapter_names=NAMES)
    accelerate(model)
    logits(model, adapter_names=NAMES)
    twin, originals = copy.deepcopy(model), [weakref.ref(module) for module in model.modules()]
    del model
    gc.collect()
    assert not any(original() is not None for original in originals)
    with OurCalls() as calls:
        assert torch.equal(logits(twin, adapter_names=NAMES), want)
    assert not calls


def test_a_pickle_made_during_a_batch_has_nothing_of_ours(twins):
    class Saver:
        def put(self, tokens):
            self.data = saved(twins[0])

        def end(self):
            pass

    options = {"max_new_tokens": 1, "adapter_names": NAMES, "streamer": (saver := Saver())}
    twins[0].generate(**tiny.prompts(twins[0].device), **options)
    assert b"llm_kernels" not in saver.data


def test_a_wrapper_of_our_forward_is_copied_around_the_stock_one(device):
    model = tiny.base_model(device)
    want = logits(model)
    accelerate(model)
    mlp = model.model.layers[0].mlp
    mlp.forward = functools.partial(mlp.forward)
    assert b"llm_kernels" not in saved(model)
    with OurCalls() as calls:
        for twin in (loaded(saved(model)), copy.deepcopy(model)):
            assert torch.equal(logits(twin), want)
    assert not calls


def test_a_write_through_the_state_reaches_the_stacks(twins):
    before = logits(twins[0], adapter_names=NAMES)
    for model in twins:
        for name, weight in model.state_dict().items():
            if "lora_B.qv" in name:
                weight.neg_()
    got, want = (logits(model, adapter_names=NAMES) for model in twins)
    assert_same(got, want)
    assert (got - before).abs().max() > 1e-3


def test_a_saved_state_outlives_the_stacks(device):
    model = tiny.peft_model(device)
    want = copy.deepcopy(model.state_dict())
    accelerate(model)
    logits(model, adapter_names=NAMES)
    state = model.state_dict()
    del model
    gc.collect()
    for weight in want.values():
        torch.full((2, *weight.shape), torch.nan, device=device)  # takes any memory that was freed
    torch.testing.assert_close(state, want, rtol=0, atol=0)


@pytest.mark.parametrize("undo", [False, True])
def test_adapters_made_in_inference_mode(device, undo):
    with torch.inference_mode():
        ours, stock = tiny.peft_model(device), tiny.peft_model(device)
    acceleration = accelerate(ours)
    assert_same(logits(ours, adapter_names=NAMES), logits(stock, adapter_names=NAMES))
    if undo:
        acceleration.undo()
    assert_same(logits(ours), logits(stock))
    assert saved(ours.state_dict()) == saved(stock.state_dict())


def test_a_pickle_of_version_1_0_0_loads(device, monkeypatch):
    """It has plain partials, the context with its banks, and parameters that view the stacks."""
    model, stock = tiny.peft_model(device), tiny.peft_model(device)
    accelerate(model)
    with monkeypatch.context() as patched:
        patched.setattr(_banks, "move", lambda weight, view: setattr(weight, "data", view))
        logits(model, adapter_names=NAMES)
    for module in model.modules():
        if vars(module).pop("__getstate__", None) and "forward" in vars(module):
            module.forward = functools.partial(module.forward.func, module)
    for banks in vars(model.base_model)[_peft._CONTEXT]._banks.values():
        del banks._pairs
    data = saved(model)
    for name in ("_norm", "_mlp", "_angles", "_attention", "_Context", "Banks", "Bank"):
        assert f"\n{name}\n".encode() in data

    assert torch.load(io.BytesIO(data), "meta", weights_only=False).device.type == "meta"
    model = loaded(data)
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in model.parameters())
    with OurCalls() as calls:
        assert_same(logits(model, adapter_names=NAMES), logits(stock, adapter_names=NAMES))
    assert calls["add_lora"] == 8 * LAYERS
    assert tiny.left(accelerate(model)) == {}
    assert b"llm_kernels" not in saved(model)
