"""Hooks on an accelerated model see, and do, what they would in the stock model."""

from contextlib import ExitStack

import pytest
import torch
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves, tree_map_only

from llm_kernels.integrations import accelerate

from . import no_sync, tiny
from .tiny import LAYERS, NAMES, OurCalls, assert_same, logits

ATTENTION, MLP = "layers.0.self_attn", "layers.0.mlp"


@pytest.fixture(params=["base", "one adapter", "mixed"])
def options(request):
    return {"base": None, "one adapter": {}, "mixed": {"adapter_names": NAMES}}[request.param]


def build(device, options):
    make = tiny.base_model if options is None else tiny.peft_model
    return make(device, family="Qwen3")


@pytest.fixture
def twins(device, options):
    ours, stock = build(device, options), build(device, options)
    accelerate(ours)
    return ours, stock


def run(model, options):
    return logits(model, **options or {})


def find(model, path):
    return model.get_decoder().get_submodule(path)


class Log:
    """Keeps each tensor that a hook is given, with a copy from that moment."""

    def __init__(self, model):
        self.names = {module: name for name, module in model.named_modules()}
        self.events, self.kept, self.copies = [], [], []

    def __call__(self, module, *given):
        leaves = tree_leaves(given)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        layouts = [(t.shape, t.is_contiguous(), t.untyped_storage().nbytes()) for t in tensors]
        strings = [leaf for leaf in leaves if isinstance(leaf, str)]
        name = self.names.get(module, type(module).__name__)
        self.events.append((name, layouts, strings, [list(vars(t)) for t in tensors]))
        self.kept += tensors
        self.copies += [tensor.clone() for tensor in tensors]

    def watch(self, stack, modules, **how):
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(self, **how))
            stack.enter_context(module.register_forward_hook(self, **how))

    def assert_equals(self, stock):
        assert self.events == stock.events
        assert_same(self.copies, stock.copies)
        assert_same(self.kept, stock.kept)


def compare(twins, options, paths, **how):
    logs, results = [Log(model) for model in twins], []
    for model, log in zip(twins, logs, strict=True):
        with ExitStack() as stack:
            log.watch(stack, [find(model, path) for path in paths], **how)
            results.append(run(model, options))
    logs[0].assert_equals(logs[1])
    assert_same(*results)
    return len(logs[0].events)


@pytest.mark.parametrize("with_kwargs", [False, True])
def test_each_module_alone(twins, options, with_kwargs):
    paths = [path for path, _ in twins[1].get_decoder().named_modules()]
    paths = [path for path in paths if "layers.1" not in path and "embedding_" not in path]
    paths = [path for path in paths if not any(part in path for part in (".odd", ".qv"))]
    assert sum(compare(twins, options, [path], with_kwargs=with_kwargs) for path in paths) >= 36


@pytest.mark.parametrize(
    "paths",
    [
        [f"{ATTENTION}.{name}" for name in ("q_norm", "k_proj", "k_norm", "v_proj")],
        [f"{MLP}.act_fn", f"{MLP}.up_proj"],
    ],
)
def test_hooks_run_in_the_same_order(twins, options, paths):
    assert compare(twins, options, paths) == 2 * len(paths)


def test_hooks_from_before(device, options):
    def watch(prepare):
        log = Log(model := build(device, options))
        log.watch(ExitStack(), [find(model, f"{ATTENTION}.q_norm"), find(model, f"{MLP}.act_fn")])
        prepare(model)
        run(model, options)
        return log

    watch(accelerate).assert_equals(watch(lambda model: None))


def test_hooks_on_the_rotary_function(twins, options):
    """Hugging Face's `kernels` makes it a module, and gives each attention a wrapper for it."""
    from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb as shared

    if not isinstance(shared, torch.nn.Module):
        pytest.skip("rotary is a plain function here")
    for pick in (lambda m: [shared], lambda m: find(m, ATTENTION)._kernel_funcs.values()):
        logs = [Log(model) for model in twins]
        for model, log in zip(twins, logs, strict=True):
            with ExitStack() as stack:
                log.watch(stack, pick(model))
                run(model, options)
        assert logs[1].events
        logs[0].assert_equals(logs[1])


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_global_hooks(twins, options, kind):
    logs = [Log(model) for model in twins]
    for model, log in zip(twins, logs, strict=True):
        with getattr(torch_module, f"register_module_{kind}")(log):
            run(model, options)
    logs[0].assert_equals(logs[1])
    with OurCalls() as calls:
        run(twins[0], options)
    assert calls["rotary_embedding"] == calls["silu_and_mul"] == LAYERS


def tilt(tensor):
    """Changes the second half of the channels, of which our rotary cache holds none."""
    tensor[..., tensor.shape[-1] // 2 :] *= -0.5
    return tensor


def tilt_sines(module, args, kwargs, *output):
    tilt(kwargs["position_embeddings"][1])


def swap_sines(module, args, kwargs):
    cos, sin = kwargs["position_embeddings"]
    return args, kwargs | {"position_embeddings": (cos, -sin)}


def on_output(change):
    def hook(module, args, output):
        return tree_map_only(torch.Tensor, change, output)

    return lambda module: module.register_forward_hook(hook)


EDITS = {
    "activation": (f"{MLP}.act_fn", on_output(torch.neg)),
    "its input": (f"{MLP}.act_fn", lambda m: m.register_forward_pre_hook(lambda _, x: -x[0])),
    "mean gate": (f"{MLP}.gate_proj", on_output(lambda x: x.mean((0, 1)))),
    "mean up": (f"{MLP}.up_proj", on_output(lambda x: x.mean(-1, keepdim=True))),
    "mean query": (f"{ATTENTION}.q_norm", on_output(lambda x: x.mean(0).expand_as(x))),
    "mean key": (f"{ATTENTION}.k_proj", on_output(lambda x: x.mean(0).expand_as(x))),
    "angles": ("rotary_emb", on_output(tilt)),
    "new angles": ("rotary_emb", on_output(lambda x: tilt(x.clone()))),
    "sines": (ATTENTION, lambda m: m.register_forward_pre_hook(swap_sines, with_kwargs=True)),
    "sines in place": (
        "layers.1",
        lambda m: m.register_forward_pre_hook(tilt_sines, with_kwargs=True),
    ),
    "next sines": (ATTENTION, lambda m: m.register_forward_hook(tilt_sines, with_kwargs=True)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_a_hook_changes_takes_effect(twins, options, edit):
    path, register = EDITS[edit]
    before = run(twins[0], options)
    for model in twins:
        register(find(model, path))
    with torch.inference_mode():
        got, want = (run(model, options) for model in twins)
    assert_same(got, want)
    assert (got - before).abs().max() > 1e-3


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.all", ".lora_dropout.all"])
def test_a_hook_added_during_generate(device, part):
    def watch(prepare):
        log = Log(model := tiny.peft_model(device))
        prepare(model)

        def after_a_step(ids, scores):
            if not log.events:
                log.watch(ExitStack(), [find(model, f"{ATTENTION}.v_proj{part}")])
            return scores

        steps = {"max_new_tokens": 3, "logits_processor": [after_a_step]}
        model.generate(**tiny.prompts(device), adapter_names=NAMES, **steps)
        assert len(log.events) == 4
        return log

    watch(accelerate).assert_equals(watch(lambda model: None))


def test_a_hook_costs_only_its_own_module_and_is_reported(device):
    model = tiny.peft_model(device, family="Qwen3")
    report = accelerate(model)
    logits(model, output_hidden_states=True, output_attentions=True)  # transformers' hooks stay
    for path in (f"{ATTENTION}.k_norm", f"{MLP}.act_fn"):
        find(model, path).register_forward_hook(lambda *call: None)
    with OurCalls() as calls:
        logits(model, adapter_names=NAMES)
    assert calls["rotary_embedding"] == calls["silu_and_mul"] == LAYERS - 1
    assert calls["add_lora"] == 8 * LAYERS
    reasons = [f"{name} is hooked or wrapped" for name in ("k_norm", "act_fn")]
    assert list(tiny.left(report).values()) == reasons
    assert report.left[f"base_model.model.model.{ATTENTION}[attention]"] == reasons[0]
    with torch_module.register_module_forward_hook(lambda *call: None):
        assert report.replaced == {}


@torch.no_grad()
def test_a_graph_outlasts_a_passing_hook(device):
    model = tiny.peft_model(device)
    inputs = tiny.prompts(device, 1)["input_ids"]
    options = {"attention_mask": torch.zeros(1, 1, 1, 1, device=device), "use_cache": False}
    out = torch.empty(len(inputs), 1, 50, device=device)

    def step():
        return out.copy_(model(inputs, adapter_names=NAMES, **options).logits)

    accelerate(model)
    step()
    replay = no_sync.capture(step)
    matrix = find(model, f"{ATTENTION}.q_proj.lora_B.qv")
    with matrix.register_forward_hook(lambda *call: None):
        logits(model, adapter_names=["all"] * 5)
    find(model, f"{ATTENTION}.v_proj.lora_B.all").weight.neg_()
    want = step().clone()
    replay()
    assert_same(out, want)
