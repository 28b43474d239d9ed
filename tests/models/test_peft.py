"""accelerate() on mixed-adapter batches, against a twin that runs stock PEFT."""

import copy

import pytest
import torch
from peft import PeftModel
from peft.utils.hotswap import hotswap_adapter

from llm_kernels.integrations import accelerate

from . import tiny
from .tiny import LAYERS, NAMES, OurCalls, assert_same, logits, prompts


@pytest.fixture
def twins(device):
    """Ours, with its adapters already stacked, and stock."""
    ours, stock = tiny.peft_model(device), tiny.peft_model(device)
    accelerate(ours)
    with torch.inference_mode():
        logits(ours, adapter_names=NAMES)
    return ours, stock


def compare(ours, stock, names=NAMES, **options):
    with OurCalls() as calls:
        got = logits(ours, adapter_names=names, **options)
    assert_same(got, logits(stock, adapter_names=names, **options))
    return calls["add_lora"]


def first_query(model):
    return model.get_base_model().model.layers[0].self_attn.q_proj


@pytest.mark.parametrize("length", [1, 7])
def test_ranks_alphas_and_targets_may_differ(twins, length):
    # In a layer, "all" and "qv" share four calls, and "odd" has two ranks for k and v.
    assert compare(*twins, length=length) == (4 + 4) * LAYERS
    assert compare(*twins, ["qv", "all"] * 2 + ["qv"], length=length) == 4 * LAYERS
    assert compare(*twins, ["__base__"] * 5, length=length) == 0


@pytest.mark.parametrize("beams", [1, 2])
def test_generate(device, twins, beams):
    options = {"max_new_tokens": 5, "num_beams": beams, "adapter_names": NAMES}
    with OurCalls() as calls:
        got, want = (model.generate(**prompts(device), **options) for model in twins)
    assert torch.equal(got, want)
    assert calls["add_lora"] == 5 * 8 * LAYERS


@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.bfloat16])
def test_bf16_is_as_close_to_fp32_as_stock(device, adapter_dtype):
    model = tiny.peft_model(device)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    exact = logits(model, 40, adapter_names=NAMES)
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(adapter_dtype if "lora_" in name else torch.bfloat16)
    stock = logits(model, 40, adapter_names=NAMES)
    accelerate(model)
    with OurCalls() as calls:
        tiny.assert_as_close(logits(model, 40, adapter_names=NAMES), stock, exact)
    assert calls["add_lora"] == 8 * LAYERS


def reload(model, folder):
    model.delete_adapter("qv")
    model.load_adapter(folder, "qv")


def write_in_place(model, folder):
    first_query(model).lora_A["all"].weight.detach().mul_(2)


def write_through_data(model, folder):
    first_query(model).lora_B["qv"].weight.data.neg_()


def assign_data(model, folder):
    weight = first_query(model).lora_B["qv"].weight
    weight.data = -weight.data


def assign_state(model, folder):
    state = {name: -weight for name, weight in model.state_dict().items() if "lora_A" in name}
    model.load_state_dict(state, strict=False, assign=True)


def merge_and_back(model, folder):
    model.merge_adapter(["odd"])
    model.unmerge_adapter()
    write_in_place(model, folder)


CHANGES = {
    "hotswap": lambda model, folder: hotswap_adapter(model, folder, "qv", str(model.device)),
    "scale": lambda model, folder: first_query(model).set_scale("all", 3),
    "to": lambda model, folder: model.bfloat16().float(),
    "base weight": lambda model, folder: first_query(model).base_layer.weight.data.neg_(),
}
for made in (reload, write_in_place, write_through_data, assign_data, assign_state, merge_and_back):
    CHANGES[made.__name__] = made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An adapter like "qv", with other weights."""
    model = tiny.add_adapter(tiny.base_model("cpu"), "default", **tiny.ADAPTERS["qv"])
    first_query(model).lora_A["default"].weight.detach().mul_(-3)
    path = str(tmp_path_factory.mktemp("adapter"))
    model.save_pretrained(path)
    return path


@pytest.mark.filterwarnings("ignore:Already unmerged")
@pytest.mark.parametrize("change", CHANGES)
def test_no_change_leaves_stale_weights(twins, folder, change):
    before = logits(twins[0], adapter_names=NAMES)
    for model in twins:
        CHANGES[change](model, folder)
    assert compare(*twins) >= 8 * LAYERS
    assert (logits(twins[0], adapter_names=NAMES) - before).abs().max() > 1e-3


def test_a_matrix_that_two_layers_share_leaves_no_stale_copy(twins):
    for model in twins:
        attention = model.get_base_model().model.layers[0].self_attn
        attention.v_proj.lora_A["all"].weight = attention.q_proj.lora_A["all"].weight
        logits(model, adapter_names=NAMES)
        write_in_place(model, None)
    assert compare(*twins) == 8 * LAYERS


def test_an_adapter_added_later_is_served_and_reported(device, folder):
    ours, stock = (
        tiny.add_adapter(tiny.base_model(device), "first", target_modules=["down_proj"])
        for _ in range(2)
    )
    report = accelerate(ours)
    assert compare(ours, stock, ["first"] * 5) == LAYERS
    for model in (ours, stock):
        model.load_adapter(folder, "later")
    assert compare(ours, stock, ["later", "first"] * 2 + ["__base__"]) == 2 * LAYERS
    assert report.replaced["base_model.model.model.layers.1.self_attn.v_proj[later]"] == "LoRA"


def test_a_model_may_be_wrapped_after_it_was_accelerated(device, folder):
    base = tiny.base_model(device)
    report = accelerate(base)
    ours, stock = (PeftModel.from_pretrained(m, folder) for m in (base, tiny.base_model(device)))
    assert compare(ours, stock, ["default"] * 5) == 0
    assert "accelerated PeftModel" in report.left["model.layers.0.self_attn.q_proj[default]"]
    accelerate(ours)
    assert compare(ours, stock, ["default"] * 5) == LAYERS


@pytest.mark.filterwarnings("ignore:Already unmerged")
def test_one_active_adapter_merging_and_disabling(twins):
    def results(model):
        model.set_adapter("odd")
        found = [logits(model), logits(model, adapter_names=NAMES)]
        with model.disable_adapter():
            found += [logits(model), logits(model, adapter_names=NAMES)]
        model.merge_adapter()
        found.append(logits(model))
        model.unmerge_adapter()
        return [*found, logits(model.merge_and_unload())]

    assert_same(*map(results, twins))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lora_bias": True}, "it has a bias"),
        ({"r": 513}, "its rank is above 512"),
        ({"target_modules": ["lm_head", "embed_tokens"]}, "in no replaced attention or MLP"),
    ],
)
def test_what_we_cannot_serve_is_left_to_peft(twins, options, reason):
    for model in twins:
        tiny.add_adapter(model, "special", **{"target_modules": ["q_proj"]} | options)
    assert reason in str(accelerate(twins[0]))
    assert compare(*twins, ["special", *NAMES[:4]]) >= 5 * LAYERS
    assert compare(*twins) == 8 * LAYERS


def test_modules_to_save_follow_their_adapter(device):
    options = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    ours, stock = (tiny.add_adapter(tiny.base_model(device), "own", **options) for _ in range(2))
    accelerate(ours)
    assert compare(ours, stock, ["own", "__base__"] * 2 + ["own"]) == LAYERS


def test_dora_is_reported_and_refused_as_by_peft(twins):
    for model in twins:
        tiny.add_adapter(model, "dora", use_dora=True, target_modules=["q_proj"])
    assert set(tiny.left(accelerate(twins[0])).values()) == {"it uses DoRA"}
    with pytest.raises(ValueError, match="DoRA"):
        logits(twins[0], adapter_names=["dora"] * 5)
    assert compare(*twins) == 8 * LAYERS


@pytest.mark.parametrize(
    ("names", "spoil", "message"),
    [
        (["typo"] * 5, "eval", "non-existing adapter"),
        (NAMES[:2], "eval", "Length of `adapter_names`"),
        (NAMES, "train", "training mode"),
        (NAMES, "merge_adapter", "merged adapters"),
    ],
)
def test_bad_batches_get_pefts_errors(twins, names, spoil, message):
    getattr(twins[0], spoil)()
    with pytest.raises(ValueError, match=message):
        logits(twins[0], adapter_names=names)


def test_stacked_adapters_can_be_saved_copied_and_trained(device, twins, tmp_path):
    ours, stock = twins
    ours.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.base_model(device), tmp_path / "odd", "odd")
    accelerate(twin := copy.deepcopy(ours))
    assert compare(twin, loaded, ["odd"] * 5) == 4 * LAYERS
    for model in twins:
        model(**prompts(device), adapter_names=NAMES).logits.square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert compare(ours, stock) == 8 * LAYERS


def test_undo(twins):
    ours, stock = twins
    accelerate(ours).undo()
    assert [*map(list, map(vars, ours.modules()))] == [*map(list, map(vars, stock.modules()))]
    with OurCalls() as calls:
        assert torch.equal(logits(ours, adapter_names=NAMES), logits(stock, adapter_names=NAMES))
    assert not calls
    assert all(weight.untyped_storage().resizable() for weight in ours.parameters())


@pytest.mark.compile
def test_a_compiled_forward_keeps_its_adapters(device):
    """On a GPU, `generate` compiles the model of its own accord if the cache is static."""
    ours, stock = (tiny.peft_model(device, num_hidden_layers=1) for _ in range(2))
    accelerate(ours)
    layer = ours.get_base_model().model.layers[0]
    layer.mlp.compile(backend="eager")
    assert_same(logits(ours, adapter_names=NAMES), logits(stock, adapter_names=NAMES))
