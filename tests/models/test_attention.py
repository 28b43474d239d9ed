"""accelerate() runs attention on paged_attention where a block table says what the mask does."""

import inspect

import pytest
import torch
import transformers

from llm_kernels.integrations import _paged, accelerate

from . import no_sync, tiny
from .test_families import build
from .tiny import LAYERS, OurCalls, assert_as_close, assert_same, base_model, logits, prompts

STEPS = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
# Releases of transformers differ in this name.
PARAMETERS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in PARAMETERS else "past_key_values"


@pytest.fixture
def everywhere(monkeypatch):
    """Serves each call that can be expressed, whether or not that is faster on this device."""
    stock = _paged.obstacle

    def obstacle(*arguments):
        reason = stock(*arguments)
        return None if reason and ("kernel" in reason or "as fast" in reason) else reason

    monkeypatch.setattr(_paged, "obstacle", obstacle)
    monkeypatch.setattr(_paged, "_is_slower", lambda *_: False)


def served(model, run):
    """How often attention ran on our op, having given stock's results."""
    with torch.no_grad():
        want = run()
        acceleration = accelerate(model)
        with OurCalls() as calls:
            assert_same(run(), want)
    acceleration.undo()
    return calls["paged_attention"]


def chunks(model, ids, mask, cache, ends=(2, 6, 7, 8, 11, 12)):
    """The logits of a text that comes in pieces, those of its padding included."""
    pieces = zip((0, *ends), ends, strict=False)
    return [
        model(ids[:, a:b], None if mask is None else mask[:, :b], **{CACHE: cache}).logits
        for a, b in pieces
    ]


@pytest.mark.usefixtures("everywhere")
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("case", ["Gemma2", "Gemma3", "Phi3", "DeepseekV3", "GptOss"])
def test_chunks_and_decodes_with_padding_and_a_hole(device, case, static):
    model, (ids, mask) = build(device, case), prompts(device, 12).values()
    mask[2, 3] = mask[3, 0] = 0
    kind = transformers.StaticCache if static else transformers.DynamicCache
    options = {"config": model.config} | ({"max_cache_len": 15} if static else {})
    assert served(model, lambda: chunks(model, ids, mask, kind(**options))) == 6 * LAYERS


@pytest.mark.usefixtures("everywhere")
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("static", [False, True])
def test_without_padding(device, batch, static):
    model, ids = base_model(device), prompts(device, 12)["input_ids"][-batch:]
    kind = transformers.StaticCache if static else transformers.DynamicCache
    options = {"config": model.config} | ({"max_cache_len": 15} if static else {})
    assert served(model, lambda: chunks(model, ids, None, kind(**options))) == 6 * LAYERS


@pytest.mark.usefixtures("everywhere")
@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 3), ({"num_beams": 2}, 3), ({"cache_implementation": "static"}, 2)],
)
def test_generate(device, options, steps):
    """For a static cache, generate passes 4-D masks, so its prefill is not ours."""
    model, options = base_model(device), STEPS | options | {"disable_compile": True}
    assert served(model, lambda: model.generate(**prompts(device), **options).logits) == 2 * steps


@pytest.mark.usefixtures("everywhere")
def test_right_padding_and_no_cache(device):
    model, (ids, mask) = base_model(device), prompts(device).values()
    mask = mask.flip(1)
    mask[:, -1] = 0
    assert served(model, lambda: model(ids, mask, use_cache=False).logits) == LAYERS


def test_the_tests_would_notice_a_missing_cap_or_sink(device):
    models = build(device, "Gemma2"), build(device, "GptOss")
    before = list(map(logits, models))
    models[0].model.layers[0].self_attn.attn_logit_softcapping = None
    models[1].model.layers[0].self_attn.sinks.data.fill_(-99)
    for model, want in zip(models, before, strict=True):
        assert (logits(model) - want).abs().max() > 1e-3


@pytest.mark.usefixtures("everywhere")
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("call", ["bias", "4-D prefill", "packed", "both ways"])
def test_other_masks_keep_transformers_function(device, implementation, call):
    model = base_model(device, "Llama", attn_implementation=implementation)
    ids, biases = prompts(device)["input_ids"], torch.randn(5, 1, 7, 7, device=device)

    def run():
        if call == "bias":
            cache = transformers.DynamicCache(config=model.config)
            model(ids[:, :6], biases[..., :6, :6], **{CACHE: cache})
            return model(ids[:, 6:], biases[..., 6:, :], **{CACHE: cache}).logits
        if call == "4-D prefill":
            return model(ids, biases > -1).logits
        if call == "packed":
            positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=device)
            return model(ids, position_ids=positions, use_cache=False).logits
        return model(**prompts(device), is_causal=False).logits

    assert served(model, run) == 0


@pytest.mark.usefixtures("everywhere")
def test_weights_dropout_and_other_functions_are_transformers(device, monkeypatch):
    model = base_model(device, attn_implementation="eager")
    assert served(model, lambda: model(**prompts(device), output_attentions=True).attentions) == 0
    assert "may read the weights" in accelerate(model).left["model.layers.0.self_attn[attention]"]

    def seeded():
        torch.manual_seed(0)
        return logits(model)

    model = base_model(device, attention_dropout=0.5).train()
    assert served(model, seeded) == 0

    def negated(*arguments, **options):
        return -sdpa(*arguments, **options)[0], None

    functions = transformers.AttentionInterface._global_mapping
    sdpa = functions["sdpa"]
    monkeypatch.setitem(functions, "sdpa", negated)
    assert served(model.eval(), seeded) == 0


@pytest.mark.usefixtures("everywhere")
def test_a_hook_may_change_the_mask(device):
    def hide(module, args, kwargs):
        kwargs["attention_mask"][..., 4, 1] = False

    model = base_model(device)
    model.model.layers[1].register_forward_pre_hook(hide, with_kwargs=True)
    assert served(model, lambda: logits(model)) == 0


@pytest.mark.usefixtures("everywhere")
@pytest.mark.parametrize("family", ["Qwen2", "GptOss"])
@torch.no_grad()
def test_a_decode_step_is_captured_and_reads_the_cache_in_place(device, family, monkeypatch):
    """A replay sees new lengths and padding."""
    dense = {
        "layer_types": ["full_attention"] * 2,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
    }
    model, (ids, mask) = base_model(device, family, **dense), prompts(device, 9).values()
    for layer in model.model.layers if family == "GptOss" else ():
        layer.mlp.forward = lambda x: (x, None)  # transformers' experts wait for the device
    caches = [transformers.StaticCache(config=model.config, max_cache_len=9) for _ in range(2)]
    want = chunks(model, ids, mask, caches[0], (6, 7, 8, 9))
    accelerate(model)
    chunks(model, ids, mask, caches[1], (6,))
    token, out, read = ids[:, 6:7].clone(), torch.empty_like(want[1]), []
    later = mask.clone()

    def spy(query, keys, *rest, stock=_paged.paged_attention, **options):
        read.append(keys.data_ptr())
        return stock(query, keys, *rest, **options)

    monkeypatch.setattr(_paged, "paged_attention", spy)
    mask.fill_(1)
    replay = no_sync.capture(lambda: out.copy_(model(token, mask, **{CACHE: caches[1]}).logits))
    assert read == [layer.keys.data_ptr() for layer in caches[1].layers]
    mask.copy_(later)
    for place in (6, 7, 8):
        token.copy_(ids[:, place, None])
        replay()
        assert_same(out, want[place - 5])


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "padded", "plain"),
    [(torch.float32, 2, 3, 2), (torch.float32, 4, 0, 0), (torch.bfloat16, 4, 2, 2)],
)
def test_the_cpu_serves_only_what_is_faster(device, dtype, kv_heads, padded, plain):
    if device.type != "cpu" or _paged.kernel_obstacle("paged_attention", device):
        pytest.skip("this is the rule for the CPU's kernel")
    model = base_model(device, dtype=dtype, num_key_value_heads=kv_heads)
    report, batch = accelerate(model), prompts(device)
    assert ("model.layers.1.self_attn[attention]" in report.replaced) == bool(padded)
    for rows, steps in ((slice(None), padded), (slice(2, None), plain)):
        with OurCalls() as calls:
            model.generate(**{name: each[rows] for name, each in batch.items()}, **STEPS)
        assert calls["paged_attention"] == steps * LAYERS


@pytest.mark.usefixtures("everywhere")
def test_bfloat16(device):
    model = base_model(device, dtype=torch.bfloat16)
    stock = logits(model)
    accelerate(model)
    with OurCalls() as calls:
        got = logits(model)
    assert calls["paged_attention"] == LAYERS
    assert_as_close(got, stock, logits(model.double()))


def test_the_config_and_the_decoders_signature_stay(device):
    model = base_model(device)
    before = dict(vars(model.config)), inspect.signature(model.model.forward)
    report = accelerate(model)
    logits(model)
    assert (vars(model.config), inspect.signature(model.model.forward)) == before
    report.undo()
    assert "forward" not in vars(model.model)


@pytest.mark.usefixtures("everywhere")
def test_gemma_3_with_an_image(device):
    """The tokens of an image see each other both ways, so only the decode steps are ours."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=build("meta", "Gemma3").config.to_dict(),
        vision_config=vision | {"num_attention_heads": 2, "image_size": 8, "patch_size": 2},
        mm_tokens_per_image=4,
        image_token_index=49,
    )
    model = tiny.randomise(transformers.Gemma3ForConditionalGeneration(config)).to(device)
    ids = torch.tensor([[0, 3, 49, 49, 49, 49, 5], [7, 49, 49, 49, 49, 2, 9]], device=device)
    inputs = {"attention_mask": (ids != 0).long(), "token_type_ids": (ids == 49).long()}
    inputs["pixel_values"] = torch.randn(2, 3, 8, 8, device=device)
    assert served(model, lambda: model.generate(ids, **inputs, **STEPS).logits) == 2 * LAYERS
    report = accelerate(model)
    assert all("vision_tower" in name or "[attention]" in name for name in report.left)
    with OurCalls() as calls:
        model.generate(ids, **inputs, max_new_tokens=1)
    assert calls == {"offset_rms_norm": 14, "rotary_embedding": 2, "gelu_and_mul": 2}
