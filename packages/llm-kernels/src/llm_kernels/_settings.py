"""The environment variables, read once."""

import os
import sys
from pathlib import Path

# Each setting that cannot be met. Until they are raised, it counts as unset.
PROBLEMS: list[Exception] = []


def raise_problems() -> None:
    """Fails the import, unless that is the command's own: it reports them."""
    program = Path(sys.argv[0]).name if sys.argv else ""
    is_command = program == "llm-kernels" or (program == "-m" and "llm_kernels" in sys.orig_argv)
    if PROBLEMS and not is_command:
        raise PROBLEMS[0]


def _choice(variable: str, *allowed: str) -> str:
    value = os.environ.get(variable, "")
    if value and value not in allowed:
        choices = " or ".join(allowed)
        PROBLEMS.append(ValueError(f"{variable} must be unset or {choices}, got {value!r}"))
    return value


def _names(variable: str) -> tuple[str, ...]:
    names = (name.strip() for name in os.environ.get(variable, "").split(","))
    return tuple(dict.fromkeys(filter(None, names)))


BACKENDS = _names("LLM_KERNELS_BACKEND")
CHECK = _choice("LLM_KERNELS_CHECK", "0", "1") == "1"
_choice("LLM_KERNELS_PDL", "0", "1")  # the binding reads this and the next two
_choice("LLM_KERNELS_TUNED", "0", "1")
BATCH_INVARIANT = _choice("LLM_KERNELS_BATCH_INVARIANT", "0", "1") == "1"
FALLBACK = _choice("LLM_KERNELS_FALLBACK", "reference") == "reference"
