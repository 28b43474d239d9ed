"""`python -m llm_kernels` is the `llm-kernels` command."""

from ._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
