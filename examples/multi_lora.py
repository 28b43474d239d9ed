"""Generates with several LoRA adapters in one batch, with and without llm_kernels."""

import argparse
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from llm_kernels.integrations import accelerate

QUESTION = "Write a poem about the sea."
# What is made when no adapter is given: rank, alpha and target modules.
RANDOM_ADAPTERS = [(16, 32, "all-linear"), (16, 32, "all-linear"), (4, 4, ["q_proj", "v_proj"])]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="*", type=Path, help="PEFT folders (default: random)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument(
        "--if-available", action="store_true", help="succeed if the model cannot be had"
    )
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    for folder in options.adapters:
        if not (folder / "adapter_config.json").is_file():
            parser.error(f"{folder} has no adapter_config.json")
    return options


def load(name: str) -> tuple[Any, Any]:
    if not (find_spec("transformers") and find_spec("peft")):
        raise OSError("it needs: pip install transformers peft")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "mps":  # which has no backend
        device = torch.device("cpu")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    # Without use_kernels=False, transformers may swap in compiled kernels from its hub.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False)
    return model.to(device), AutoTokenizer.from_pretrained(name)


def with_adapters(model: Any, folders: list[Path]) -> Any:
    from peft import LoraConfig, PeftModel, get_peft_model

    dtype = model.dtype
    if folders:
        model = PeftModel.from_pretrained(model, folders[0], "adapter0")
        for number, folder in enumerate(folders[1:], 1):
            model.load_adapter(folder, f"adapter{number}")
    else:
        first, *others = (
            LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules=targets)
            for rank, alpha, targets in RANDOM_ADAPTERS
        )
        torch.manual_seed(0)
        model = get_peft_model(model, first, adapter_name="random0")
        for number, config in enumerate(others, 1):
            model.add_adapter(f"random{number}", config)
        for name, weight in model.named_parameters():
            if "lora_B" in name:  # it starts as zeros, which would change nothing
                torch.nn.init.normal_(weight, std=0.03)
    for weight in model.parameters():  # PEFT widens adapters to fp32, which is slower
        weight.data = weight.data.to(dtype)
    return model.eval()


def generate(model: Any, tokenizer: Any, names: list[str], tokens: int) -> tuple[list[str], float]:
    """Returns an answer for each adapter name, and the tokens per second."""
    chats = [[{"role": "user", "content": QUESTION}]] * len(names)
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    options = {**batch.to(model.device), "adapter_names": names, "do_sample": False}
    model.generate(**options, max_new_tokens=2)  # warms up
    start = time.perf_counter()
    output = model.generate(**options, min_new_tokens=tokens, max_new_tokens=tokens).cpu()
    speed = len(names) * tokens / (time.perf_counter() - start)
    return tokenizer.batch_decode(output[:, -tokens:]), speed


def main() -> int:
    options = parse()
    try:
        model, tokenizer = load(options.model)
    except OSError as error:
        print(f"Cannot run {options.model}: {error}", file=sys.stderr)
        return 0 if options.if_available else 1
    model = with_adapters(model, options.adapters)
    names = ["__base__", *model.peft_config]

    stock, stock_speed = generate(model, tokenizer, names, options.tokens)
    print(accelerate(model))
    ours, our_speed = generate(model, tokenizer, names, options.tokens)

    print(f"\n{QUESTION}")
    for name, before, after in zip(names, stock, ours, strict=True):
        print(f"{name:>10}: {after!r}")
        if before != after:
            print(f"{'but PEFT':>10}: {before!r}")
    if stock == ours:
        print("PEFT alone gives the same text.")
    print(
        f"\nTokens/s on {model.device}: {stock_speed:.1f} with PEFT alone, "
        f"{our_speed:.1f} with llm_kernels ({our_speed / stock_speed:.2f}x)"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
