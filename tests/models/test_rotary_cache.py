"""rotary_cache() against transformers' rotary modules, with released models' RoPE settings."""

import copy
import math
import sys

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import llm_kernels as K

LONGEST, TRAINED = "max_position_embeddings", "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {TRAINED: 8192}
YARN = {"type": "yarn", "factor": 4.0, TRAINED: 32768}
DEEPSEEK = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, TRAINED: 4096}
DEEPSEEK |= {"mscale": 1.0, "mscale_all_dim": 1.0}
GPT_OSS = {"rope_type": "yarn", "factor": 32.0, "truncate": False, TRAINED: 4096}
DYNAMIC = {"type": "dynamic", "factor": 2.0}
# Phi-3's own lists have the same length and range.
LONGROPE = {"type": "longrope", "short_factor": [1 + pair / 25 for pair in range(48)]}
LONGROPE |= {"long_factor": [1.08 + pair * 1.35 for pair in range(48)]}
PHI3 = {LONGEST: 131072, TRAINED: 4096}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}

# The family, rotary_dim, rope_theta, rope_scaling, and the lengths at the config's top level.
MODELS = {
    "Llama 2": ("Llama", 128, None, None, {}),
    "Mistral": ("Mistral", 128, 1e6, None, {}),
    "Vicuna 16k": ("Llama", 128, None, {"type": "linear", "factor": 4.0}, {}),
    "dynamic, stretched": ("Llama", 128, 1e6, DYNAMIC, {LONGEST: 2048}),
    "dynamic, within its length": ("Llama", 128, 1e6, DYNAMIC, {LONGEST: 32768}),
    "Hunyuan": ("HunYuanDenseV1", 128, 1e4, DYNAMIC | {"alpha": 1000.0, "factor": 1.0}, {}),
    "Llama 3.1": ("Llama", 128, 5e5, LLAMA3, {}),
    "Llama 3.2": ("Llama", 64, 5e5, LLAMA3 | {"factor": 32.0}, {}),
    "Llama 4 Scout": ("Llama", 128, 5e5, LLAMA3 | {"factor": 16.0, "high_freq_factor": 1.0}, {}),
    "Qwen2.5": ("Qwen2", 128, 1e6, YARN, {}),
    "yarn, one length": ("Llama", 128, 1e4, {"type": "yarn", "factor": 4.0}, {LONGEST: 2048}),
    "yarn, no factor": ("Llama", 128, 1e6, YARN | {"factor": None}, {LONGEST: 98304}),
    "yarn, other betas": ("Llama", 64, 1e4, YARN | {"beta_fast": 8, "beta_slow": 2}, {}),
    "OLMo 3": ("Llama", 128, 5e5, YARN | {"attention_factor": 1.2079, TRAINED: 8192}, {}),
    "DeepSeek-V3": ("DeepseekV3", 64, 1e4, DEEPSEEK, {}),
    "unequal mscales": ("DeepseekV3", 64, 1e4, DEEPSEEK | {"mscale_all_dim": 0.707}, {}),
    "one mscale": ("DeepseekV3", 64, 1e4, DEEPSEEK | {"mscale": 0.7, "mscale_all_dim": 0}, {}),
    "gpt-oss": ("GptOss", 64, 150000, GPT_OSS, {}),
    "Phi-3": ("Phi3", 96, 1e4, LONGROPE, PHI3),
    "Phi-3, as yarn": ("Phi3", 96, 1e4, LONGROPE | {"type": "yarn"}, PHI3),
    "longrope, a factor": ("Phi3", 96, 1e4, LONGROPE | {"factor": 4.0}, PHI3),
    "longrope, a gain": ("Phi3", 96, 1e4, LONGROPE | {"attention_factor": 1.5}, PHI3),
    "Gemma 4": ("Llama", 512, 1e6, PROPORTIONAL, {}),
    "proportional, a factor": ("Llama", 64, 1e4, PROPORTIONAL | {"factor": 8.0}, {}),
}


def rotary_module(family, width, theta, scaling, lengths):
    options = {"hidden_size": 2 * width, "num_attention_heads": 2, "num_key_value_heads": 2}
    options |= {"head_dim": width, "rope_scaling": copy.deepcopy(scaling), LONGEST: 131072}
    options |= lengths | ({"rope_theta": theta} if theta else {})
    config = getattr(transformers, f"{family}Config")(**options)
    source = sys.modules[getattr(transformers, f"{family}Model").__module__]
    return getattr(source, f"{family}RotaryEmbedding")(config)


@pytest.mark.parametrize("length", [4096, 4097])
@pytest.mark.parametrize("model", MODELS)
def test_the_cache_is_transformers(model, length):
    _, width, theta, scaling, lengths = MODELS[model]
    module = rotary_module(*MODELS[model])
    waves = module(torch.zeros(1), torch.arange(length)[None])
    want = torch.cat([wave[0, :, : width // 2] for wave in waves], 1)
    # transformers' angles are fp32, so their error grows with them.
    angles = torch.outer(torch.arange(length), module.inv_freq).repeat(1, 2)
    as_saved = K.rotary_cache(width, length, theta, scaling=scaling and scaling | lengths)
    as_loaded = K.rotary_cache(width, length, scaling=module.config.rope_parameters | lengths)
    for got in (as_saved, as_loaded):
        assert (got.shape, got.dtype) == ((length, width), torch.float32)
        assert ((got - want).abs() <= 1e-6 * (1 + angles)).all()


def test_every_type_of_transformers_is_compared():
    types = {s.get("rope_type", s.get("type")) for *_, s, _ in MODELS.values() if s}
    assert types >= set(ROPE_INIT_FUNCTIONS)


def test_other_names_of_a_type():
    def cache(scaling):
        return K.rotary_cache(96, 9, scaling=scaling)

    sections = {"mrope_section": [16, 16, 16], "mrope_interleaved": True}
    for names in ({}, {"type": "mrope"}, {"type": "mrope", "rope_type": "default"}):
        assert torch.equal(cache(names | sections), cache(None))
    assert torch.equal(cache(LONGROPE | PHI3 | {"type": "su"}), cache(LONGROPE | PHI3))


@pytest.mark.parametrize(("length", "mscale"), [(4096, 1.25), (4097, 1.5)])
def test_phi_moes_mscales_replace_the_derived_one(length, mscale):
    scaling = LONGROPE | {TRAINED: 4096, "short_mscale": 1.25, "long_mscale": 1.5}
    assert K.rotary_cache(96, length, scaling=scaling)[0].tolist() == [mscale] * 48 + [0] * 48


def test_far_positions_keep_their_precision():
    last = 2**20 - 1
    angles = [last * 1e4 ** (-pair / 3) for pair in range(3)]
    want = torch.tensor([*map(math.cos, angles), *map(math.sin, angles)])
    torch.testing.assert_close(K.rotary_cache(6, last + 1)[last], want, rtol=0, atol=1e-7)


def test_rotary_embedding_with_it_rotates_as_llama_does(device):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    positions = torch.tensor([[0, 5, 63]])
    heads = torch.randn(1, 3, 2, 128, generator=torch.Generator().manual_seed(0))
    waves = rotary_module(*MODELS["Qwen2.5"])(heads, positions)
    want, _ = apply_rotary_pos_emb(heads, heads, *waves, unsqueeze_dim=2)
    heads, cache = heads.to(device), K.rotary_cache(128, 64, 1e6, scaling=YARN, device=device)
    K.rotary_embedding(positions.to(device), heads, None, 128, cache)
    torch.testing.assert_close(heads.cpu(), want, rtol=0, atol=5e-5)


def test_dtype_and_default_device():
    assert torch.equal(K.rotary_cache(8, 9, dtype=torch.bfloat16), K.rotary_cache(8, 9).bfloat16())
    want = K.rotary_cache(96, 9, scaling=LONGROPE | PHI3)
    with torch.device("meta"):
        assert K.rotary_cache(8, 9).is_meta
        assert torch.equal(K.rotary_cache(96, 9, scaling=LONGROPE | PHI3, device="cpu"), want)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rotary_dim": 7}, "rotary_dim must be even, got 7"),
        ({"rotary_dim": 96.0}, "rotary_dim must be an integer, got float"),
        ({"max_positions": 0}, "max_positions must be a positive integer, got 0"),
        ({"base": math.nan}, "base must be a finite number above 1, got nan"),
        ({"base": 1e4, "scaling": {"rope_theta": 1e6}}, "base must be None or equal"),
        ({"dtype": torch.int32}, "dtype must .* got torch.int32"),
        ({"device": "gpu"}, "device must .* got 'gpu'"),
        ({"scaling": "yarn"}, "scaling must be a mapping or None, got str"),
        ({"scaling": {"type": "ntk"}}, "rope_type among .* got 'ntk'"),
        ({"scaling": {"factor": 2.0}}, "must have a 'rope_type'"),
        ({"scaling": {"full_attention": YARN}}, "one layer type, got .'full_attention'"),
        ({"scaling": {"type": "linear"}}, "the key 'factor'"),
        ({"scaling": {"type": "linear", "factor": "2"}}, "'factor'. must .* got '2'"),
        ({"scaling": YARN | {"factor": 0}}, "'factor'. must .* got 0"),
        ({"scaling": {"type": "yarn", "factor": 4.0}}, f"the key '{TRAINED}'"),
        ({"scaling": DYNAMIC}, f"the key '{LONGEST}'"),
        ({"scaling": LONGROPE | {LONGEST: 131072}}, f"the key '{TRAINED}'"),
        ({"scaling": LONGROPE | {TRAINED: 4096}}, f"the key '{LONGEST}'"),
        ({"scaling": LONGROPE | PHI3, "rotary_dim": 64}, r"'short_factor'. must .*\(32\)"),
        ({"scaling": LLAMA3 | {"high_freq_factor": 0.5}}, "'high_freq_factor'. must be at least"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(RuntimeError, match=f"^rotary_cache: .*{message}"):
        K.rotary_cache(**{"rotary_dim": 96, "max_positions": 8} | arguments)
