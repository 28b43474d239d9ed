"""Times a whole model that serves a batch of mixed LoRA adapters."""
