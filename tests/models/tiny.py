"""Small random models, and the means to compare them with untouched twins."""

from collections import Counter

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from llm_kernels.integrations._serving import kernel_obstacle

LAYERS = 2
SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 50,
    "eos_token_id": None,
    "pad_token_id": 0,
}
ADAPTERS = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "qv": {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
    "odd": {
        "r": 3,
        "lora_alpha": 5,
        "use_rslora": True,
        "target_modules": ["k_proj", "v_proj", "up_proj", "down_proj"],
        "rank_pattern": {"v_proj": 20},
        "alpha_pattern": {"down_proj": 1},
    },
}
NAMES = ["all", "__base__", "odd", "qv", "all"]


def randomise(model, part=""):
    """No weight keeps a value that would hide a fault, such as a norm's 1 or a bias's 0."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if part in name:
            values = torch.randn(weight.shape, generator=generator) * 0.1
            weight.detach().copy_(values + ("norm" in name))
    return model.eval()


def base_model(device, family="Qwen2", dtype=torch.float32, **options):
    config = getattr(transformers, f"{family}Config")(**SIZES | options)
    return randomise(getattr(transformers, f"{family}ForCausalLM")(config)).to(device, dtype)


def add_adapter(model, name, **options):
    config = LoraConfig(task_type="CAUSAL_LM", **options)
    if hasattr(model, "peft_config"):
        model.add_adapter(name, config)
    else:
        model = get_peft_model(model, config, adapter_name=name)
    return randomise(model, f".{name}.")


def peft_model(device, **options):
    model = base_model(device, **options)
    for name, adapter in ADAPTERS.items():
        model = add_adapter(model, name, **adapter)
    return model


def prompts(device, length=7):
    """Left-padded."""
    ids = torch.randint(1, 50, (len(NAMES), length), generator=torch.Generator().manual_seed(1))
    ids[1, : length // 2] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


@torch.no_grad()
def logits(model, length=7, **options):
    batch = prompts(model.device, length)
    return model(**batch, **options).logits[batch["attention_mask"].bool()].float()


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def assert_as_close(got, stock, exact):
    """Rounding is noise, so two equally good results differ a little in their error."""
    assert (got - exact).norm() <= 1.1 * (stock - exact).norm()


def attention_calls(device):
    """In a padded prefill in fp32, for which only the CPU's kernel is faster than SDPA."""
    return LAYERS * (device.type == "cpu" and not kernel_obstacle("paged_attention", device))


def left(report):
    """Without attention itself, which depends on the device."""
    return {name: why for name, why in report.left.items() if "[attention]" not in name}


class OurCalls(TorchDispatchMode):
    """Counts the calls of our ops, by name."""

    def __enter__(self):
        self.counts = Counter()
        super().__enter__()
        return self.counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "llm_kernels":
            self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})
