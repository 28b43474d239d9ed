"""The parts of a model that the plugin may serve. A benchmark leaves some out, to weigh each."""

from .._routing import Unserved

ON = {
    *("int4", "fp8", "plain", "head", "gate"),
    *("plain experts", "fp8 experts", "int4 experts", "LoRA on experts"),
    *("attention", "sampling", "rotary", "norm"),
}


def require(part: str) -> None:
    if part not in ON:
        raise Unserved(f"our part for {part} is off")
