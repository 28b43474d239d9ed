"""The entry point under `vllm.general_plugins`.

vLLM loads every installed plugin unless told otherwise. This one lies outside `llm_kernels`, so
that no backend is even loaded until the user names it.
"""

import os


def register() -> None:
    """Routes vLLM's ops to ours if `VLLM_PLUGINS` names `llm_kernels`.

    That variable, unlike one of our own, is part of the key of vLLM's cache of compiled graphs.
    """
    if "llm_kernels" in os.environ.get("VLLM_PLUGINS", "").split(","):
        from llm_kernels.integrations._vllm import install

        install()
