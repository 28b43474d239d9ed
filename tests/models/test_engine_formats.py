"""examples/engine on quantised checkpoints and experts, against transformers on their values."""

from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from examples.engine import Engine, Request
from examples.engine.scheme import Scheme

from . import no_sync, quantised, recorded, tiny
from .logits import all_logits
from .quantised import awq, compressed, fp8, gptq, mxfp4, pack_quantized

PROMPT = [(7 * i * i + i // 3) % 56 for i in range(40)]
# k and v end within a block of 128, and so does every input but the MLP's.
SIZES = dict(hidden_size=160, intermediate_size=128, head_dim=32, vocab_size=56)
SIZES |= dict(max_position_embeddings=128)
YARN = dict(rope_type="yarn", factor=4.0, truncate=False, original_max_position_embeddings=32)
QWEN3_MOE = dict(num_experts=8, num_experts_per_tok=3, moe_intermediate_size=128)
MODELS = {
    "Qwen2": {},
    "Qwen3Moe": QWEN3_MOE | dict(norm_topk_prob=True, mlp_only_layers=[0], intermediate_size=96),
    "Mixtral": dict(num_local_experts=4, num_experts_per_tok=2, sliding_window=9),
    "GptOss": dict(num_local_experts=5, sliding_window=9, rope_parameters=YARN),
}

AWQ = dict(quant_method="awq", bits=4, group_size=32, version="GEMM", zero_point=True)
GPTQ = dict(quant_method="gptq", bits=4, group_size=64, desc_act=True)
FP8 = dict(quant_method="fp8", activation_scheme="dynamic")
BLOCKS = FP8 | dict(fmt="e4m3", weight_block_size=[128, 128])
INT4 = dict(type="int", num_bits=4, strategy="group", group_size=32)
FLOAT = dict(type="float", num_bits=8, symmetric=True)
TOKEN = FLOAT | dict(strategy="token", dynamic=True)

LINEAR = r"(_proj|\.w[123])\.weight"
ordered = partial(gptq, order_seed=1)
per_tensor, per_row = partial(fp8, block=(None, None)), partial(fp8, block=(1, None))
in_blocks = partial(fp8, block=(128, 128), key="weight_scale_inv")
# The family, quantization_config, the formats, and how many products q, k and v need.
CASES = {
    "awq": ("Qwen2", AWQ, {LINEAR: awq}, 1),
    "awq, some left plain": ("Qwen2", AWQ, {"k_proj|up_proj": None, LINEAR: awq}, 3),
    "gptq, act-order": ("Qwen2", GPTQ, {f"lm_head|{LINEAR}": ordered}, 1),
    "gptq_v2, unlike orders and groups": (
        "Qwen2",
        GPTQ | dict(checkpoint_format="gptq_v2", dynamic={"+:.*v_proj": {"group_size": 32}}),
        {
            "q_proj.weight|gate_proj": partial(ordered, offset=0, order_seed=2),
            "v_proj.weight": partial(ordered, offset=0, group=32),
            LINEAR: partial(ordered, offset=0),
        },
        3,
    ),
    "pack-quantized": ("Qwen2", compressed(INT4), {LINEAR: pack_quantized}, 1),
    "pack-quantized, zero points, act-order": (
        "Qwen2",
        compressed(INT4 | dict(symmetric=False, actorder="group")),
        {LINEAR: partial(pack_quantized, symmetric=False, order_seed=1)},
        1,
    ),
    "fp8 per tensor": ("Qwen2", FP8, {LINEAR: per_tensor}, 1),
    "fp8 per row": (
        "Qwen2", compressed(FLOAT | dict(strategy="channel"), TOKEN), {LINEAR: per_row}, 1
    ),
    "fp8, unlike static inputs": (
        "Qwen2",
        FP8 | dict(activation_scheme="static"),
        {
            "v_proj.weight": partial(per_tensor, input_scale=0.003),
            LINEAR: partial(per_tensor, input_scale=0.005),
        },
        2,
    ),
    "fp8 blocks": ("Qwen2", BLOCKS, {LINEAR: in_blocks}, 2),
    "Qwen3-MoE": ("Qwen3Moe", None, {}, 1),
    "Qwen3-MoE, gptq": ("Qwen3Moe", GPTQ, {f"gate.weight|{LINEAR}": ordered}, 1),
    "Qwen3-MoE, pack-quantized": ("Qwen3Moe", compressed(INT4), {LINEAR: pack_quantized}, 1),
    "Qwen3-MoE, fp8 blocks": ("Qwen3Moe", BLOCKS, {LINEAR: in_blocks}, 2),
    "Mixtral": ("Mixtral", None, {}, 1),
    "Mixtral, awq": ("Mixtral", AWQ, {LINEAR: awq}, 1),
    "Mixtral, fp8 per tensor": ("Mixtral", FP8, {LINEAR: per_tensor}, 1),
    "gpt-oss": ("GptOss", None, {}, 1),
    "gpt-oss, mxfp4": ("GptOss", dict(quant_method="mxfp4"), {"_proj$": mxfp4}, 1),
}  # fmt: skip


def save(folder, family, config, formats, **options):
    model = tiny.base_model("cpu", family, **SIZES | MODELS[family] | options)
    return quantised.save(model, folder, config, formats)


def load(folder, inputs, dtype=torch.float32):
    """transformers' model of the values, whose inputs go through fp8 where the engine's do."""
    model = AutoModelForCausalLM.from_pretrained(
        folder / "plain", dtype=dtype, experts_implementation="eager", use_kernels=False
    )
    for name, module in model.named_modules():
        if name in inputs:
            module.register_forward_pre_hook(lambda _, x, change=inputs[name]: change(*x))
        elif name.endswith(".experts") and inputs:
            module.forward = partial(fp8_experts, module, next(iter(inputs.values())))
    return model


def fp8_experts(experts, change, x, ids, weights):
    gate, up = torch.einsum("tkoi,ti->tko", experts.gate_up_proj[ids], change(x)).chunk(2, -1)
    slots = torch.einsum("tkoi,tki->tko", experts.down_proj[ids], change(experts.act_fn(gate) * up))
    return (slots * weights[..., None]).sum(1).to(x.dtype)


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([PROMPT])).logits[0].float()


def errors(got, want):
    return (got - want).norm(dim=1) / want.norm(dim=1)


def assert_follows(got, want, is_fp8):
    if not is_fp8:
        return tiny.assert_same(got, want)
    # A last bit can tip an input to the next code, and every later token then differs a little.
    assert errors(got, want)[:3].min() < 1e-5
    assert errors(got, want).median() < 0.03
    return None


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("case")
    *given, products = CASES[request.param]
    return folder, save(folder, *given), products


@pytest.fixture
def make_engine(device):
    return partial(Engine, device=device, dtype=torch.float32, cache_tokens=128, graphs=False)


def test_logits_follow_transformers(case, make_engine):
    folder, inputs, products = case
    engine = make_engine(folder / "quantised")
    assert len(engine.model.layers[0].attention.qkv.products) == products
    assert_follows(all_logits(engine, PROMPT), logits_of(load(folder, inputs)), bool(inputs))


def test_bf16_is_as_close_to_fp32_as_transformers(case, make_engine):
    """By the median, as rounding sends a few tokens to other experts."""
    folder, inputs, _ = case
    got = all_logits(make_engine(folder / "quantised", dtype=torch.bfloat16), PROMPT)
    stock, exact = (logits_of(load(folder, inputs, t)) for t in (torch.bfloat16, torch.float32))
    assert errors(got, exact).median() <= 1.25 * errors(stock, exact).median()


def test_decoding_in_graphs_changes_no_token(case, make_engine, device, monkeypatch):
    """Other devices than CUDA replay recorded steps."""
    if device.type != "cuda":
        monkeypatch.setattr("examples.engine.engine.capture_for", lambda device: no_sync.capture)
    outputs = []
    for graphs in (False, True):
        options = dict(dtype=torch.bfloat16, max_sequences=2, graphs=graphs)
        engine = make_engine(case[0] / "quantised", **options)
        assert bool(engine.graphs) == graphs
        outputs.append(engine.generate([Request(PROMPT[:14], 5), Request(PROMPT[20:23], 4)]))
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("name", ["awq, some left plain", "gptq, act-order", "gpt-oss, mxfp4"])
def test_an_adapter_follows_peft(name, tmp_path, make_engine):
    inputs = save(tmp_path, *CASES[name][:3])
    targets = r".*\.(q|v|o)_proj|.*mlp\.(gate|up|down)_proj"
    tiny.add_adapter(load(tmp_path, inputs), "mine", target_modules=targets).save_pretrained(
        tmp_path
    )
    want = logits_of(PeftModel.from_pretrained(load(tmp_path, inputs), tmp_path / "mine"))
    engine = make_engine(tmp_path / "quantised", {"mine": tmp_path / "mine"})
    tiny.assert_same(all_logits(engine, PROMPT, "mine"), want)
    tiny.assert_same(all_logits(engine, PROMPT), logits_of(load(tmp_path, inputs)))


def test_the_gate_is_fused_unless_an_adapter_needs_the_halves(tmp_path, make_engine):
    model = load(tmp_path, save(tmp_path, *CASES["awq"][:3]))
    model = tiny.add_adapter(model, "mine", target_modules=["up_proj"], layers_to_transform=[1])
    model.save_pretrained(tmp_path)
    engine = make_engine(tmp_path / "quantised", {"mine": tmp_path / "mine"})
    for adapter, unfused in ((None, 0), ("mine", 1)):
        with tiny.OurCalls() as calls:
            all_logits(engine, PROMPT, adapter)
        assert (calls["int4_linear"], calls["silu_and_mul"]) == (4 * tiny.LAYERS, unfused)


def test_an_adapter_on_the_experts_is_refused(tmp_path, make_engine):
    """As PEFT saved it when each expert was a module."""
    model = load(tmp_path, save(tmp_path, *CASES["Mixtral"][:3]))
    tiny.add_adapter(model, "default", target_modules=["q_proj"]).save_pretrained(tmp_path)
    expert = "base_model.model.model.layers.0.block_sparse_moe.experts.0.w1"
    tensors = {f"{expert}.lora_{half}.weight": torch.zeros(8, 8) for half in "AB"}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="it targets experts, which is not supported"):
        make_engine(tmp_path / "plain", {"mine": tmp_path})


def test_qwen3_moe_with_other_routing_and_windows(tmp_path, make_engine):
    options = dict(norm_topk_prob=False, decoder_sparse_step=2, mlp_only_layers=[])
    save(tmp_path, "Qwen3Moe", None, {}, use_sliding_window=True, sliding_window=9, **options)
    got = all_logits(make_engine(tmp_path / "plain"), PROMPT)
    tiny.assert_same(got, logits_of(load(tmp_path, {})))


RECORDED = torch.load(Path(__file__).parents[1] / "data/quantised-layers.pt", weights_only=True)


@pytest.mark.parametrize("name", RECORDED)
def test_a_layer_that_a_tool_wrote_has_the_tools_values(name, device, tmp_path):
    layer = RECORDED[name]
    got = recorded.values(layer, tmp_path, device)
    assert torch.equal(recorded.sample(got), layer["values"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(quant_method="bitsandbytes"), "quant_method='bitsandbytes' is not supported"),
        (AWQ | dict(version="gemv"), "awq with version='gemv' is not supported"),
        (AWQ | dict(group_size=48), "awq with group_size=48"),
        (GPTQ | dict(bits=8), "gptq with bits=8"),
        (GPTQ | dict(dynamic={"+:.*down_proj": {"bits": 3}}), "gptq with bits=3"),
        (GPTQ | dict(checkpoint_format="marlin"), "gptq with checkpoint_format='marlin'"),
        (FP8 | dict(weight_block_size=[1, 32]), r"fp8 with weight_block_size=\[1, 32\]"),
        (compressed(INT4 | dict(num_bits=8)), "int weights of num_bits=8"),
        (compressed(INT4, TOKEN), "int weights and input_activations={'type': 'float'"),
        (compressed(INT4, format="int-quantized"), "format='int-quantized'"),
        (compressed(FLOAT, format="nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
        (compressed(FLOAT), "float weights and input_activations=None"),
        (compressed(FLOAT, TOKEN | dict(type="int")), "inputs of type='int'"),
        (compressed(INT4, transform_config={"config_groups": {}}), "transform_config="),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_an_unsupported_scheme_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        Scheme(config)


@pytest.mark.parametrize(
    ("family", "config", "formats", "message"),
    [
        ("Qwen2", None, {LINEAR: per_tensor}, "q_proj.weight is torch.float8_e4m3fn, in a format"),
        ("Qwen2", GPTQ, {LINEAR: awq}, r"q_proj.qweight must have shape \[20, 128\]"),
        ("Qwen2", FP8, {LINEAR: in_blocks}, r"q_proj, of shape \[1, 2\], do not fit it"),
        ("Qwen2", GPTQ, {LINEAR: partial(gptq, group=16)}, "cannot load .*q_proj: pack_gptq"),
        ("Mixtral", AWQ, {r"3\.w\d": None, LINEAR: awq}, "3.w1 must be quantised as .*0.w1 is"),
        ("Mixtral", AWQ, {"w2": None, LINEAR: awq}, "experts must have one format"),
        ("Mixtral", GPTQ, {"w1": ordered, LINEAR: gptq}, "0.w1 and .*0.w3 cannot be one product"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, make_engine, family, config, formats, message):
    save(tmp_path, family, config, formats)
    with pytest.raises(ValueError, match=message):
        make_engine(tmp_path / "quantised")
