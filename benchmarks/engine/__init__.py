"""Times whole steps of vLLM, with and without the plugin."""
