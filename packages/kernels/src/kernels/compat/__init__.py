"""`llm_kernels.compat` under its short name."""
