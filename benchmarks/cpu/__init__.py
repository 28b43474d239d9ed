"""Times the CPU backend beside torch, and the example engine beside transformers."""
