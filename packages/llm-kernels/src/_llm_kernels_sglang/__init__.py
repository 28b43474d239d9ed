"""The entry point under `sglang.srt.plugins`.

SGLang loads every installed plugin unless told otherwise. This one lies outside `llm_kernels`, so
that no backend is even loaded until the user names it.
"""

import os


def register() -> None:
    """Routes SGLang's calls to our ops if `SGLANG_PLUGINS` names `llm_kernels`."""
    if "llm_kernels" in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        from llm_kernels.integrations._sglang import install

        install()
