"""What a caller asks for, and what it gets back."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field


@dataclass(eq=False)
class Request:
    """The engine appends to `output` until the request is `finished`."""

    prompt: Sequence[int]
    max_new_tokens: int = 64
    _: KW_ONLY
    adapter: str | None = None
    stop_tokens: Collection[int] = ()  # one of these ends the output, and is part of it
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = field(default_factory=lambda: random.getrandbits(63))
    output: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.prompt, list | tuple) and self.prompt):
            raise ValueError(f"prompt must be a list of one token id or more, got {self.prompt!r}")
        if not isinstance(self.stop_tokens, Collection):
            raise ValueError(f"stop_tokens must be a collection of ids, got {self.stop_tokens!r}")
        for token in (*self.prompt, *self.stop_tokens):
            check_integer("a token id", token, 0)
        check_integer("max_new_tokens", self.max_new_tokens, 1)
        check_integer("top_k", self.top_k, 0)
        check_integer("seed", self.seed, 0, 2**63 - 1)
        for name, high in (("temperature", math.inf), ("top_p", 1), ("min_p", 1)):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and 0 <= value <= high and math.isfinite(value)):
                raise ValueError(f"{name} must be a finite number from 0 to {high}, got {value!r}")

    @property
    def finished(self) -> bool:
        stopped = bool(self.output) and self.output[-1] in self.stop_tokens
        return stopped or len(self.output) >= self.max_new_tokens


def check_integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> None:
    if not (isinstance(value, int) and low <= value <= high):
        raise ValueError(f"{name} must be an integer from {low} to {high}, got {value!r}")
