"""Reads vLLM's log."""


def plugin_lines(log: str) -> list[str]:
    """What the plugin said, without vLLM's prefix."""
    return [line[at:] for line in log.splitlines() if (at := line.find("llm-kernels ")) >= 0]
