"""examples/engine against transformers and PEFT."""

import json
import shutil
import sys
from functools import partial

import pytest
import torch
import transformers
from fresh import run_fresh
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file

from examples.engine import Engine, Request, checkpoint
from examples.engine import __main__ as command

from . import crowds, no_sync, tiny

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = dict(rope_type="yarn", factor=4.0)
TRAINED = dict(original_max_position_embeddings=32, rope_theta=500.0)
MODELS = {
    "llama": ("Llama", dict(attention_bias=True, mlp_bias=True, rope_parameters=LLAMA3 | TRAINED)),
    "qwen2": ("Qwen2", dict(tie_word_embeddings=True, rope_parameters=YARN | TRAINED)),
    "qwen3": ("Qwen3", dict(head_dim=32)),
    "window": ("Qwen2", dict(use_sliding_window=True, sliding_window=9, max_window_layers=1)),
}
# Their lengths lie around a page's 16 tokens.
PROMPTS = [[(7 * i * i + n) % 50 for i in range(n)] for n in (37, 1, 16, 15, 21, 3)]
NAMES = ["all", None, "odd", "qv", "late", "all"]


def base_model(name="qwen3"):
    family, options = MODELS[name]
    return tiny.base_model("cpu", family, max_position_embeddings=128, **options)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a model and its adapters, and PEFT's model of them."""
    folder, model = tmp_path_factory.mktemp("saved"), base_model()
    model.save_pretrained(folder / "model")
    late = dict(r=2, target_modules=["o_proj", "gate_proj"], layers_to_transform=[1])
    for name, options in (tiny.ADAPTERS | {"late": late}).items():
        model = tiny.add_adapter(model, name, **options)
    model.save_pretrained(folder, selected_adapters=["all", "odd", "late"])
    model.save_pretrained(folder, selected_adapters=["qv"], safe_serialization=False)
    return folder, model


@pytest.fixture
def make_engine(saved, device):
    adapters = {name: saved[0] / name for name in NAMES if name}
    options = dict(device=device, dtype=torch.float32, graphs=False)
    return partial(Engine, saved[0] / "model", adapters, **options)


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "copy")


def assert_follows(engine, model, requests):
    """At every new token, the engine has the logits of `model` and takes the likeliest."""
    logits, forward = [], engine.model
    engine.model = lambda batch: logits.append(forward(batch)) or logits[-1]
    engine.generate(requests)
    for request, got in zip(requests, torch.stack(logits, 1).cpu(), strict=True):
        ids = torch.tensor([request.prompt + request.output[:-1]])
        is_peft = hasattr(model, "peft_config")
        options = {"adapter_names": [request.adapter or "__base__"]} if is_peft else {}
        with torch.no_grad():
            want = model(ids, **options).logits[0, len(request.prompt) - 1 :]
        tiny.assert_same(got, want)
        assert request.output == want.argmax(1).tolist()


def mixed_requests():
    """With different adapters, lengths and ways to sample."""
    ways = [{}, dict(temperature=1), dict(temperature=2, top_k=9, top_p=0.8, min_p=0.1)] * 2
    return [
        Request(prompt, 20 - 3 * i, adapter=name, seed=i, **way)
        for i, (prompt, name, way) in enumerate(zip(PROMPTS, NAMES, ways, strict=True))
    ]


@pytest.fixture
def alone(make_engine):
    engine = make_engine()
    return [engine.generate([request])[0] for request in mixed_requests()]


@pytest.mark.parametrize("name", MODELS)
def test_sharded_checkpoints_follow_transformers(device, tmp_path, name):
    model = base_model(name)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    engine = Engine(tmp_path, device=device, dtype=torch.float32, graphs=False)
    assert_follows(engine, model, [Request(prompt, 5) for prompt in PROMPTS])


@pytest.mark.parametrize("name", ["llama", "window"])
def test_a_config_as_transformers_4_wrote_it(device, tmp_path, name):
    model = base_model(name)
    model.save_pretrained(tmp_path)
    rope = dict(model.config.rope_parameters)
    old = dict(rope_theta=rope.pop("rope_theta"), rope_scaling=rope, torch_dtype="float32")
    edit(tmp_path / "config.json", **old, rope_parameters=None, layer_types=None, dtype=None)
    engine = Engine(tmp_path, device=device, graphs=False)
    assert_follows(engine, model, [Request(PROMPTS[0], 2)])


def test_adapters_follow_peft(saved, make_engine):
    requests = [Request(ids, 5, adapter=name) for ids, name in zip(PROMPTS, NAMES, strict=True)]
    assert_follows(make_engine(), saved[1], requests)


def test_bf16_is_as_close_to_fp32_as_transformers(saved, make_engine):
    engine, logits = make_engine(dtype=torch.bfloat16), []
    engine.model = lambda batch, run=engine.model: logits.append(run(batch)) or logits[-1]
    ids = torch.randint(50, (40, 9), generator=torch.Generator().manual_seed(0))
    engine.generate([Request(prompt, 1) for prompt in ids.tolist()])
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, saved[0] / "model")
    with torch.no_grad():
        stock, exact = (load(dtype=t)(ids).logits[:, -1] for t in (torch.bfloat16, torch.float32))
    tiny.assert_as_close(logits[0].cpu(), stock, exact)


@pytest.mark.parametrize(("step_tokens", "max_sequences"), [(512, 64), (7, 64), (16, 2), (1, 64)])
def test_batching_and_chunks_change_no_token(make_engine, alone, step_tokens, max_sequences):
    engine = make_engine(step_tokens=step_tokens, max_sequences=max_sequences)
    engine.model.cache = torch.full_like(engine.model.cache, torch.nan)
    sizes, forward = [], engine.model
    engine.model = lambda b: sizes.append((len(b.tokens), len(b.seq_lens))) or forward(b)
    assert engine.generate(mixed_requests()) == alone
    tokens, sequences = map(max, zip(*sizes, strict=True))
    assert tokens == min(step_tokens, sum(map(len, PROMPTS)))
    assert sequences <= max_sequences


def test_a_request_joins_those_that_are_running(make_engine, alone):
    engine, requests = make_engine(), mixed_requests()
    for count, request in enumerate(requests, 1):
        engine.add(request)
        assert engine.step() == requests[:count]
    engine.generate([])
    assert [request.output for request in requests] == alone
    assert engine.step() == []


def test_a_full_cache_preempts_and_changes_no_token(make_engine, alone):
    engine, requests, preempted = make_engine(cache_tokens=64), mixed_requests(), False
    engine.add(*requests)
    while engine.busy:
        engine.step()
        preempted |= any(sequence.request.output for sequence in engine.scheduler.waiting)
    assert preempted
    assert [request.output for request in requests] == alone
    assert sorted(engine.scheduler.free_pages) == [0, 1, 2, 3]
    assert len(engine.generate([Request([1] * 60, 4)])[0]) == 4


def test_decoding_from_recorded_steps_changes_no_token(make_engine, alone, monkeypatch):
    """The recording fails at a wait for the device, and its replay runs no Python of the model."""
    monkeypatch.setattr("examples.engine.engine.capture_for", lambda device: no_sync.capture)
    engine = make_engine(graphs=True, max_sequences=6, cache_tokens=256)
    eager, forward = [], engine.model
    engine.model = lambda batch: eager.append(batch) or forward(batch)
    assert engine.generate(mixed_requests()) == alone
    assert engine.generate(mixed_requests()[1:2]) == alone[1:2]  # no adapter, and no prefill
    assert len(eager) == 1, "only the first step has prompts"


def test_padding_writes_nothing_to_the_cache(make_engine, monkeypatch):
    monkeypatch.setattr("examples.engine.engine.capture_for", lambda device: no_sync.capture)
    caches = []
    for graphs in (False, True):
        engine = make_engine(graphs=graphs, max_sequences=4, cache_tokens=256)
        caches.append(engine.model.cache.zero_())
        engine.generate(mixed_requests()[3:])
    tiny.assert_same(*caches)


@pytest.mark.accelerator
def test_decoding_in_cuda_graphs_changes_no_token(make_engine, alone, device):
    engine = make_engine(graphs=True, max_sequences=6)
    assert bool(engine.graphs) == (device.type == "cuda")
    assert engine.generate(mixed_requests()) == alone


def test_each_request_samples_in_its_own_way(make_engine):
    hot = dict(temperature=50, seed=1)
    ways = [{}, hot | {"top_k": 1}, hot | {"top_p": 1e-3}, hot | {"min_p": 1}, hot, hot]
    requests = [Request(PROMPTS[0], 12, **way) for way in (*ways, hot | {"seed": 2})]
    greedy, *narrowed, first, again, other = make_engine().generate(requests)
    assert narrowed == [greedy] * 3
    assert greedy != first == again != other
    assert len(set(first)) > 6, "each token needs a draw of its own"


def test_a_stop_token_ends_the_output(make_engine, alone):
    request = mixed_requests()[1]
    request.stop_tokens = {stop := alone[1][5]}
    assert make_engine().generate([request]) == [alone[1][: alone[1].index(stop) + 1]]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"prompt": []}, "prompt must be a list of one token id or more"),
        ({"prompt": "text"}, "prompt must be a list"),
        ({"prompt": [1, -1]}, "a token id must be an integer from 0"),
        ({"prompt": [50, 1]}, "a token id must be an integer from 0 to 49, got 50"),
        ({"max_new_tokens": 0}, "max_new_tokens must be an integer from 1"),
        ({"max_new_tokens": 128}, "a prompt of 1 tokens and 128 new ones must fit 128"),
        ({"adapter": "typo"}, r"adapter must be None or one of \['all', .*got 'typo'"),
        ({"stop_tokens": 2}, "stop_tokens must be a collection"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"top_p": 1.5}, "top_p must be a finite number from 0 to 1"),
        ({"top_k": 2.5}, "top_k must be an integer"),
        ({"seed": 2**63}, "seed must be an integer"),
    ],
)
def test_a_bad_request_queues_nothing(make_engine, options, error):
    engine = make_engine()
    with pytest.raises(ValueError, match=error):
        engine.add(Request([1]), Request(**{"prompt": [1]} | options))
    assert not engine.busy


def test_requests_and_limits_that_could_never_finish(make_engine):
    engine, request = make_engine(cache_tokens=32), Request([1], 2)
    with pytest.raises(ValueError, match="must fit 32, the smaller of cache_tokens"):
        engine.add(Request([1], 32))
    with pytest.raises(ValueError, match="only once"):
        engine.add(request, request)
    for name in ("cache_tokens", "max_sequences", "step_tokens"):
        with pytest.raises(ValueError, match=f"{name} must be an integer from 1"):
            make_engine(**{name: 0})


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"lora_bias": True}, "lora_bias=True is not supported"),
        ({"modules_to_save": ["norm"]}, r"modules_to_save=\['norm'\] is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' needs altered base weights"),
        ({"target_modules": ["lm_head"]}, "it holds base_model.model.lm_head"),
        ({"target_modules": ["embed_tokens"]}, "it holds base_model.model.model.embed_tokens"),
    ],
)
def test_an_unsupported_adapter_is_refused_with_its_cause(saved, tmp_path, options, cause):
    model = tiny.add_adapter(base_model(), "odd", **{"target_modules": ["q_proj"]} | options)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"cannot load the adapter 'mine': {cause}"):
        Engine(saved[0] / "model", {"mine": tmp_path / "odd"})


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"num_hidden_layers": 3}, "it targets model.layers.2.self_attn.q_proj, which the model"),
        ({"hidden_size": 32}, "its matrices for model.layers.0.self_attn.q_proj must have shapes"),
    ],
)
def test_an_adapter_for_another_model(saved, tmp_path, sizes, cause):
    model = tiny.base_model("cpu", "Qwen3", head_dim=32, **sizes)
    tiny.add_adapter(model, "default", target_modules=["q_proj"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        Engine(saved[0] / "model", {"mine": tmp_path})


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"model_type": "gemma"}, "model_type must be one of .*, got 'gemma'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method='hqq' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act must be silu"),
        ({"vocab_size": None}, "lacks 'vocab_size'"),
        ({"vocab_size": 51}, r"embed_tokens.weight must have shape \[51, 64\], got \[50, 64\]"),
        ({"model_type": "qwen2"}, "holds model.layers.0.self_attn.k_norm.weight"),
    ],
)
def test_an_unsupported_config(copied, changes, error):
    edit(copied / "model/config.json", **changes)
    with pytest.raises(ValueError, match=error):
        Engine(copied / "model")


def test_each_file_comes_from_the_hub_by_name(saved, device, tmp_path, monkeypatch):
    """Mirrors may not list a repository, and no two files need share a folder."""
    base_model().save_pretrained(tmp_path, max_shard_size="100KB")
    repositories = {"some/model": tmp_path, "some/adapter": saved[0] / "qv"}

    def download(repository, name):
        if not (file := repositories[repository] / name).is_file():
            raise EntryNotFoundError("404")
        (folder := tmp_path / "cache" / name).mkdir(parents=True, exist_ok=True)
        return shutil.copy(file, folder)

    monkeypatch.setattr(checkpoint, "hf_hub_download", download)
    options = dict(device=device, dtype=torch.float32, graphs=False)
    engine = Engine("some/model", {"qv": "some/adapter"}, **options)
    assert_follows(engine, saved[1], [Request(PROMPTS[0], 5, adapter="qv")])
    with pytest.raises(FileNotFoundError, match=r"cannot find config\.json in some/adapter: 404"):
        Engine("some/adapter", **options)


def test_missing_files_and_tensors(copied):
    with pytest.raises(FileNotFoundError, match="typo is not a folder"):
        Engine(copied / "typo")
    (copied / "all/adapter_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"cannot find adapter_model\.safetensors or"):
        Engine(copied / "model", {"all": copied / "all"})
    file = copied / "model/model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "lm_head" not in k}, file)
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        Engine(copied / "model")


@pytest.mark.model
@pytest.mark.large
def test_the_command_gives_transformers_greedy_tokens_on_a_real_model(monkeypatch, capsys, device):
    engine = partial(Engine, device=device, dtype=torch.float32, step_tokens=32)
    monkeypatch.setattr(command, "Engine", engine)
    monkeypatch.setattr(command, "ROUNDS", 1)
    monkeypatch.setattr(sys, "argv", ["", *command.QUESTIONS[:2], "--model", REAL, "--tokens=12"])
    assert command.main(command.parse()) == 0
    printed = capsys.readouterr().out
    assert "Lima" in printed
    assert "2 of 2 answers have exactly transformers' greedy tokens" in printed


@pytest.mark.large
def test_with_batch_invariance_logits_have_the_same_bits_among_63_others(device, tmp_path):
    """The model is wide enough for a product to choose its kernel by the number of rows."""
    sizes = dict(hidden_size=512, intermediate_size=1408, head_dim=64, vocab_size=1000)
    model = tiny.base_model("cpu", "Qwen3", max_position_embeddings=128, **sizes)
    model.save_pretrained(tmp_path / "model")
    tiny.add_adapter(model, "all", **tiny.ADAPTERS["all"]).save_pretrained(tmp_path)
    setting = dict(LLM_KERNELS_BATCH_INVARIANT="1")
    assert run_fresh(crowds.differing_logits, device, tmp_path, **setting) == {}
