"""Drop-in modules with other libraries' signatures: `vllm` and `sglang`."""
