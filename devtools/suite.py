"""Which tests a session asks pytest for."""

from pathlib import Path

# The tests that every backend runs.
BACKEND_TESTS = ("tests/conformance", "tests/test_gradients.py")
# Those that reach every kernel, and leave out what is the same on each instruction set of a CPU.
_KERNELS = """activation attention awq experts fp8 fp8_groups fusions grouped_topk kv_cache linear
lora moe_align moe_sum norm properties range rotary sample topk"""
KERNEL_TESTS = tuple(f"tests/conformance/test_{name}.py" for name in _KERNELS.split())
# For an emulated device. Tracing sees only the spec's fakes, which are the same for every backend.
EMULATED = "not large and not compile"
SMALL = f"{EMULATED} and not huge and not model"
# What is worth repeating on a backend's fallback kernels, or under a sanitizer.
SECOND_PASS = ["-m", "not model and not huge and not compile"]
# The tests of the ops whose native kernels CUDA's tuned ones hide.
WITH_TUNED_KERNELS = tuple(
    f"tests/conformance/test_{name}.py"
    for name in ("attention", "batch_invariance", "experts", "linear", "lora")
)
# Sweeps over the GPU kernels' thresholds, which take minutes in Ascend's interpreter.
SLOW_TO_INTERPRET = (
    "unaligned_rows",
    "many_loaded_adapters",
    "adapter_counts",
    "(awkward_layouts and many_segments)",
    "(low_rank_rows_outside and bgmv)",
    "(low_rank_values_outside and 256-)",
    "(squares_leave_the_range and 33000)",
    # Thousands of draws, and what other tests of these ops show in less time.
    "test_samplers",
    "rows_of_any_shape",
    "split_among_blocks",
    "(test_sample.py and [reference)",
    "test_varlen",
    "has_the_bits_of_its_steps",
    "((awkward_layouts or stride_of_zero or real_chip) and (paged_attention- or sample-))",
    "((test_attention.py or test_kv_cache.py) and [float16)",
    "(each_output_against and (attention or cache or sample))",
    "(real_chip and many_segments)",
    "(lists_of_pairs and bgmv)",
    "(both_sides_of_a_limit and moe_sum)",
)
# On Ascend these try only the composites of products, which tests/conformance also checks on the
# CPU. Here it is enough that each runs on that backend's kernels in every dtype.
SHARED_COMPOSITES = (
    *(f"test_{name}.py" for name in ("experts", "linear", "packing")),
    "((linear or _experts) and (awkward_layouts or stride_of_zero or test_property))",
)


def has_avx512() -> bool:
    """Whether the CPU backend passes AVX2 over here, unless it is asked for."""
    return "avx512vl" in Path("/proc/cpuinfo").read_text().split()


def selection(backend: str, paths: tuple[str, ...] = BACKEND_TESTS) -> tuple[str, ...]:
    """pytest's options for the tests in `paths`, unless later arguments name others."""
    return f"--backend={backend}", f"--override-ini=testpaths={' '.join(paths)}"
