"""Which tests a session asks pytest for."""

# The tests that every backend runs.
BACKEND_TESTS = ("tests/conformance", "tests/test_gradients.py")
# What is worth repeating on a backend's fallback kernels, or under a sanitizer.
SECOND_PASS = ["-m", "not model and not huge and not compile"]


def selection(backend: str, paths: tuple[str, ...] = BACKEND_TESTS) -> tuple[str, ...]:
    """pytest's options for the tests in `paths`, unless later arguments name others."""
    return f"--backend={backend}", f"--override-ini=testpaths={' '.join(paths)}"
