"""SGLang's whole engine with the plugin in fp16, against a reference in fp32."""

from functools import partial

import pytest
import torch

from .checkpoints import LAYERS, VOCABULARY, save_adapter, save_model
from .compare import generate, score
from .harness import run_engine

TOKENS = 4
# Two ranks are two schedulers, joined by gloo.
each_size = pytest.mark.parametrize("ranks", [1, 2])


def prompts_of(*lengths):
    return [torch.randint(3, VOCABULARY, (length,)).tolist() for length in lengths]


def assert_close(logprobs, exact):
    torch.testing.assert_close(torch.tensor(logprobs), torch.as_tensor(exact), atol=0.015, rtol=0)


def served(run):
    return {line.removeprefix("llm-kernels serves ") for line in run.log if " serves " in line}


def generate_twice_and_draw(prompts, engine):
    tokens, logprobs = generate(engine, prompts[:-1], TOKENS)
    late = generate(engine, prompts[-1:], TOKENS)  # it finds its prefix in the cache
    settings = dict(temperature=2.0, top_k=3, max_new_tokens=1)
    drawn = engine.generate(input_ids=[prompts[0]] * 24, sampling_params=settings)
    return tokens + late[0], logprobs + late[1], {each["output_ids"][0] for each in drawn}


@each_size
def test_a_mixture_of_experts_with_chunks_and_a_shared_prefix(ranks, tmp_path):
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    model = save_model(tmp_path, "qwen3_moe", norm_topk_prob=True, **experts)
    prompts = prompts_of(5, 37, 1)
    prompts.append(prompts[1][:21] + prompts[0])
    settings = dict(model_path=str(tmp_path), chunked_prefill_size=16)
    work = partial(generate_twice_and_draw, prompts)
    ours = run_engine(work, plugin=True, tp_size=ranks, ep_size=ranks, **settings)
    tokens, logprobs, drawn = ours.result
    scoring = partial(score, prompts=prompts, continuations=tokens)
    stock = run_engine(scoring, plugin=False, dtype="float32", **settings)

    assert_close(logprobs, stock.result)
    assert drawn == set(model(torch.tensor(prompts[:1])).logits[0, -1].topk(3).indices.tolist())
    each = dict(paged_attention=LAYERS, moe_experts=LAYERS, rotary_embedding=LAYERS)
    norms = dict(rms_norm=1 + 2 * LAYERS, fused_add_rms_norm=2 * LAYERS)
    assert ours.steps and all(step == each | norms for step in ours.steps), ours.steps
    assert ours.draws > 0
    assert served(ours) == {"RMSNorm", "RotaryEmbedding", "attention", "experts", "sampling"}
    # The package is installed there too, but not named.
    assert stock.steps and not any(stock.steps) and not stock.log


def test_windows_and_soft_caps(tmp_path):
    caps = dict(attn_logit_softcapping=1.0, final_logit_softcapping=None, query_pre_attn_scalar=8)
    model = save_model(tmp_path, "gemma2", sliding_window=6, hidden_act="gelu_pytorch_tanh", **caps)
    prompts = prompts_of(3, 19)
    work = partial(generate, prompts=prompts, tokens=TOKENS)
    ours = run_engine(work, plugin=True, model_path=str(tmp_path), dtype="float16")

    for prompt, tokens, logprobs in zip(prompts, *ours.result, strict=True):
        exact = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -TOKENS:].log_softmax(1)
        assert_close(logprobs, exact[range(TOKENS), tokens])
    assert served(ours) == {"GemmaRMSNorm", "GeluAndMul", "RotaryEmbedding", "attention"}


# With room for two, a small adapter takes the slot of a large one, and that one then comes back.
BATCHES = [["large", None, "large"], ["small", "partial", "small"], ["large"] * 3, [None] * 3]


def generate_batches(prompts, engine):
    return [generate(engine, prompts, TOKENS, adapters) for adapters in BATCHES]


def score_batches(prompts, results, engine):
    pairs = zip(results, BATCHES, strict=True)
    return [score(engine, prompts, tokens, adapters) for (tokens, _), adapters in pairs]


@each_size
def test_adapters_of_several_ranks_and_scales(ranks, tmp_path):
    save_model(tmp_path, "llama", tie_word_embeddings=False)
    adapters = dict(
        large=save_adapter(tmp_path / "large", 16, 12),
        small=save_adapter(tmp_path / "small", 4, 12),
        partial=save_adapter(tmp_path / "partial", 8, 16, "q_proj", "v_proj", "lm_head"),
    )
    prompts = prompts_of(5, 11, 2)
    settings = dict(
        model_path=str(tmp_path), lora_paths=adapters, max_loras_per_batch=2, page_size=4
    )
    ours = run_engine(partial(generate_batches, prompts), plugin=True, tp_size=ranks, **settings)
    scoring = partial(score_batches, prompts, ours.result)
    stock = run_engine(scoring, plugin=False, dtype="float32", **settings)

    assert_close([logprobs for _, logprobs in ours.result], stock.result)
    assert len({str(tokens) for tokens, _ in ours.result}) == len(BATCHES)
    assert {step.get("add_lora") for step in ours.steps} == {4 * LAYERS, None}
    assert not any("add_lora" in step for step in ours.steps[-TOKENS:])
    assert served(ours) == {"RMSNorm", "SiluAndMul", "RotaryEmbedding", "attention", "LoRA"}
