"""Which tests a session asks pytest for."""

# The tests that every backend runs.
BACKEND_TESTS = ("tests/conformance", "tests/test_gradients.py")
# What is worth repeating on a backend's fallback kernels, or under a sanitizer.
SECOND_PASS = ["-m", "not model and not huge and not compile"]
# Sweeps over the GPU kernels' thresholds, which take minutes in Ascend's interpreter.
SLOW_TO_INTERPRET = (
    "unaligned_rows",
    "many_loaded_adapters",
    "adapter_counts",
    "(awkward_layouts and many_segments)",
    "(low_rank_rows_outside and bgmv)",
    "(low_rank_values_outside and 256-)",
    "(squares_leave_the_range and 33000)",
)


def selection(backend: str, paths: tuple[str, ...] = BACKEND_TESTS) -> tuple[str, ...]:
    """pytest's options for the tests in `paths`, unless later arguments name others."""
    return f"--backend={backend}", f"--override-ini=testpaths={' '.join(paths)}"
