"""The environment variables, read once."""

import os


def _choice(variable: str, *allowed: str) -> str:
    value = os.environ.get(variable, "")
    if value and value not in allowed:
        raise ValueError(f"{variable} must be unset or {' or '.join(allowed)}, got {value!r}")
    return value


def _names(variable: str) -> tuple[str, ...]:
    names = (name.strip() for name in os.environ.get(variable, "").split(","))
    return tuple(dict.fromkeys(filter(None, names)))


BACKENDS = _names("LLM_KERNELS_BACKEND")
CHECK = _choice("LLM_KERNELS_CHECK", "0", "1") == "1"
FALLBACK = _choice("LLM_KERNELS_FALLBACK", "reference") == "reference"
