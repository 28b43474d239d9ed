"""Times llm-kernels beside vLLM, SGLang and torch.compile on one NVIDIA GPU."""
