"""Builds, tests and demonstrates the packages. `nox --list` shows the sessions.

Arguments after `--` go to pytest, or to the benchmark that the session runs.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from devtools import (
    aarch64,
    ascend,
    compute_sanitizer,
    cuda,
    engines,
    release,
    rocm,
    sanitizers,
    wheels,
    xpu,
)
from devtools.environment import (
    CACHE,
    Environment,
    for_device,
    managed,
    option_parser,
    requirements,
)
from devtools.suite import (
    BACKEND_TESTS,
    EMULATED,
    KERNEL_TESTS,
    SECOND_PASS,
    SHARED_COMPOSITES,
    SLOW_TO_INTERPRET,
    SMALL,
    WITH_TUNED_KERNELS,
    has_avx512,
    selection,
)

nox.options.sessions = ["test"]
nox.options.default_venv_backend = "none"

# In parallel, but a file at a time, so that the huge cases do not run at once.
BY_FILE = ["-q", "-nauto", "--maxprocesses=4", "--dist=loadfile"]
NO_GPU = (
    "No {vendor} GPU was found: the Python that runs nox must have {torch} build of torch that "
    "sees one. `nox -s build-{name}` needs neither"
)
CUDA_WHEEL_TESTS = ("test_cuda.py", "test_cuda_probe.py")
NATIVE_SUFFIXES = (".cpp", ".cu", ".cuh", ".h", ".hip")


@nox.session
def demo(session: nox.Session) -> None:
    """Build the backend that fits this machine, install it, then time its ops and an engine."""
    if architectures := cuda.local_architectures():
        environment = for_device(session, "cuda", "build")
        nvcc = cuda.find_nvcc() or cuda.fetch_nvcc(environment)
        backend = cuda.build(environment, nvcc, architectures)
    elif architectures := rocm.local_architectures():
        environment = for_device(session, "hip", "build")
        backend = rocm.build(environment, architectures)
    elif xpu.has_gpu():
        environment = for_device(session, "xpu", "build")
        backend = xpu.build(environment)
    else:
        session.log("Using the CPU. An AMD or Intel GPU needs its build of torch beside nox.")
        environment = managed(session, "build")
        backend = wheels.build(environment, "kernels-cpu")
    environment = wheels.install(environment, "demo", [*wheels.build_core(environment), backend])
    environment.run("llm-kernels", "bench", *session.posargs)
    _add_model_libraries(environment)
    environment.run(environment.python, "examples/multi_lora.py", "--if-available")
    if environment.python == Path(sys.executable) and not find_spec("transformers"):
        session.warn("Leaving out examples/engine, which needs: pip install transformers")
    else:
        # Arguments narrow the benchmark to make a quick run, so the engine is brief too.
        brief = ("--tokens=8", "What is the capital of Peru?") if session.posargs else ()
        environment.module("examples.engine", "--if-available", *brief)


@nox.session
def test(session: nox.Session) -> None:
    """Lint, then run every test that needs no accelerator."""
    lint(session)
    _test_on_cpu(session, ("tests",))


@nox.session
def prepare(session: nox.Session) -> None:
    """Install what the sessions without a device share, so that they can run side by side."""
    managed(session, "build", "lint", "test", "parallel", "model")


@nox.session(name="test-cpu")
def test_cpu(session: nox.Session) -> None:
    """Run the conformance suite on the CPU backend."""
    _test_on_cpu(session, BACKEND_TESTS)


@nox.session(name="sanitize-cpu")
def sanitize_cpu(session: nox.Session) -> None:
    """Run the conformance suite and a long property run under AddressSanitizer and UBSan."""
    sanitizers.test_cpu(managed(session, "build", "test"))


@nox.session(name="test-aarch64")
def test_aarch64(session: nox.Session) -> None:
    """Cross-build the CPU wheel for aarch64, audit it, and test its kernels under QEMU."""
    aarch64.test(managed(session, "build"))


@nox.session(name="test-cuda")
def test_cuda(session: nox.Session) -> None:
    """Run the conformance suite on an NVIDIA GPU. `-- --wheels DIR` tests built wheels."""
    environment, arguments = _with_cuda_backend(session, "test")
    paths, nvcc = (*BACKEND_TESTS, "tests/cuda"), str(cuda.find_nvcc() or "nvcc")
    _pytest(environment, "cuda", ["-m", "not model", *arguments], paths, CUDACXX=nvcc)
    if not arguments:
        # Once more on the paths that older GPUs take.
        _pytest(environment, "cuda", SECOND_PASS, LLM_KERNELS_CUDA_ARCH="80")
        # And on the kernels that AMD and Intel GPUs run.
        _pytest(environment, "cuda", SECOND_PASS, WITH_TUNED_KERNELS, LLM_KERNELS_TUNED="0")


@nox.session(name="sanitize-cuda")
def sanitize_cuda(session: nox.Session) -> None:
    """Run the conformance suite under compute-sanitizer's memcheck and racecheck."""
    environment, arguments = _with_cuda_backend(session, "test")
    compute_sanitizer.test(environment, arguments)


@nox.session(name="test-rocm")
def test_rocm(session: nox.Session) -> None:
    """Run the conformance suite on an AMD GPU."""
    architectures = rocm.local_architectures()
    if not architectures:
        session.error(NO_GPU.format(vendor="AMD", torch="a ROCm", name="rocm"))
    environment = for_device(session, "hip", "build", "test")
    _test_on_gpu(environment, "rocm", rocm.build(environment, architectures))


@nox.session(name="test-xpu")
def test_xpu(session: nox.Session) -> None:
    """Run the conformance suite on an Intel GPU."""
    if not xpu.has_gpu():
        session.error(NO_GPU.format(vendor="Intel", torch="an XPU", name="xpu"))
    environment = for_device(session, "xpu", "build", "test")
    _test_on_gpu(environment, "xpu", xpu.build(environment))


@nox.session(name="test-portable")
def test_portable(session: nox.Session) -> None:
    """Run the conformance suite on the GPU kernels with no GPU. `-- --width N` picks the warp."""
    parser = option_parser()
    parser.add_argument("--width", type=int, choices=(16, 32, 64), action="append")
    parser.add_argument("--unit", choices=xpu.MATRIX_UNITS, action="append")
    parser.add_argument("--sources", default="*,*/*", help="only these, as in 'lora*,linear/*'")
    options, arguments = parser.parse_known_args(session.posargs)
    by_width = {width: unit for unit, width in xpu.MATRIX_UNITS.items()}
    asked = {*(options.unit or ()), *(by_width[width] for width in options.width or ())}
    units = sorted(asked or {by_width[16], by_width[64]}, key=list(xpu.MATRIX_UNITS).index)
    environment = managed(session, "build", "test", "parallel")
    icpx = xpu.need_icpx(environment)
    core = wheels.build_core(environment)
    build_at = partial(xpu.build_portable, environment, icpx, options.sources)
    with ThreadPoolExecutor() as pool:  # each build is one translation unit
        backends = list(pool.map(build_at, units))
    variables = xpu.runtime_variables(icpx) | xpu.KEEP_COMPILED_KERNELS | {"OMP_NUM_THREADS": "1"}
    chosen = ["-q", "-m", EMULATED, "-nauto", "--maxprocesses=8", "--dist=worksteal", *arguments]
    for unit, backend in zip(units, backends, strict=True):
        installed = wheels.install(environment, f"portable-{unit}", [*core, backend])
        session.log(f"Sub-groups of {xpu.MATRIX_UNITS[unit]}, with {unit}")
        _pytest(installed, "portable", chosen, ("tests/conformance",), **variables)


@nox.session(name="test-ascend")
def test_ascend(session: nox.Session) -> None:
    """Run the conformance suite on an Ascend NPU."""
    environment = ascend.npu_environment(session)
    _test_on_gpu(environment, "ascend", wheels.build(environment, "kernels-ascend"))


@nox.session(name="test-ascend-host")
def test_ascend_host(session: nox.Session) -> None:
    """Interpret and compile the Ascend kernels with no NPU, and write their wheel into dist/."""
    environment = ascend.host_environment(session)
    built = [*wheels.build_core(environment), wheels.build(environment, "kernels-ascend")]
    wheels.publish(environment, [*built, wheels.build(environment, "kernels")])
    environment = wheels.install(environment, "ascend", built).with_folder(ascend.HARNESS)
    launches = wheels.BUILD / "ascend-launches.jsonl"
    launches.write_text("")
    shared = {"ASCEND_HOST_LAUNCHES": str(launches), "OMP_NUM_THREADS": "1"}

    small = ["-q", "-n", "auto", "--dist=worksteal", "--in-order", "-m", SMALL]
    suite = ("tests/conformance", "tests/ascend/interpreted")
    left_out = " or ".join((*SLOW_TO_INTERPRET, *SHARED_COMPOSITES))
    arguments = [*small, *(session.posargs or ["-k", f"not ({left_out})"])]
    _pytest(environment, "ascend-interpreted", arguments, suite, TRITON_INTERPRET="1", **shared)
    if not session.posargs:
        rest = ("tests/ascend/compiled", "tests/wheels/test_ascend.py")
        _pytest(environment, "ascend", ["-q"], rest, **shared)
        for group in ascend.FRONT_ENDS:
            upstream, shared["ASCEND_HOST_TRITON"] = ascend.with_alone(environment, group)
            _pytest(upstream, "ascend", ["-q"], ("tests/ascend/front_end",), **shared)


@nox.session(name="test-vllm")
def test_vllm(session: nox.Session) -> None:
    """Test the vLLM plugin on the CPU, in the official layers. `-- --older` takes 0.35.0."""
    older, arguments = engines.options(session)
    environment, version = engines.vllm(session, older)
    _pytest(environment, "cpu", arguments, ("tests/vllm_plugin",), TESTED_VLLM=version)


@nox.session(name="test-vllm-ascend")
def test_vllm_ascend(session: nox.Session) -> None:
    """Test the vLLM plugin on the CPU, beside vllm-ascend's registration and in its LoRA."""
    environment, _ = engines.vllm(session, older=True)
    environment, version = ascend.with_alone(environment, "vllm-ascend")
    suite = ("tests/vllm_plugin_ascend",)
    _pytest(environment, "cpu", session.posargs, suite, ASCEND_HOST_VLLM_ASCEND=version)


@nox.session(name="test-sglang")
def test_sglang(session: nox.Session) -> None:
    """Test the SGLang plugin on the CPU, in the official engine. `-- --older` takes 0.5.23."""
    older, arguments = engines.options(session)
    _pytest(engines.sglang(session, older), "cpu", ["-q", *arguments], ("tests/sglang_plugin",))


@nox.session(name="test-signatures")
def test_signatures(session: nox.Session) -> None:
    """Compare the drop-in modules' signatures with the source in their originals' wheels."""
    environment = managed(session, "test")
    for need in requirements("upstream"):
        environment = environment.with_folder(engines.downloaded(environment, need))
    for name in wheels.CORE:
        environment = environment.with_folder(wheels.source_of(name) / "src")
    _pytest(environment, "cpu", ["-q", *session.posargs], ("tests/upstream",))


@nox.session(name="test-formats")
def test_formats(session: nox.Session) -> None:
    """Have each format's own tool quantise a real model, and compare the example engine with it."""
    environment = managed(session, "build", "test")
    built = [*wheels.build_core(environment), wheels.build(environment, "kernels-cpu")]
    environment = _with_format_tools(wheels.install(environment, "cpu", built))
    if session.posargs == ["--record"]:
        environment.with_folder(Path("tests")).module("formats.record")
    else:
        _pytest(environment, "cpu", ["-q", *session.posargs], ("tests/formats",))


@nox.session(name="test-installs")
def test_installs(session: nox.Session) -> None:
    """Install the packages in every documented way, each in a clean environment."""
    release.test_installs(session)


@nox.session(name="test-wheels")
def test_wheels(session: nox.Session) -> None:
    """Run `llm-kernels check` and the conformance suite on the wheels in dist/. `-- BACKEND`"""
    environment, backend, arguments = release.built_backend(session)
    environment.run("llm-kernels", "check")
    _pytest(environment, backend, ["-m", "not model", *arguments])


@nox.session(name="bench-cpu")
def bench_cpu(session: nox.Session) -> None:
    """Time the CPU backend beside torch, and the example engine beside transformers."""
    environment = managed(session, "build", "model")
    built = [*wheels.build_core(environment), wheels.build(environment, "kernels-cpu")]
    wheels.install(environment, "cpu", built).module("benchmarks.cpu", *session.posargs)


@nox.session(name="bench-cuda")
def bench_cuda(session: nox.Session) -> None:
    """Time the CUDA backend beside its peers. `-- --wheels DIR` times built wheels."""
    environment, arguments = _with_cuda_backend(session, "bench")
    environment.module("benchmarks", *arguments)


@nox.session(name="bench-products")
def bench_products(session: nox.Session) -> None:
    """Time linear layers and experts beside their peers. `-- --wheels DIR` times built wheels."""
    environment, arguments = _with_cuda_backend(session, "run")
    environment.module("benchmarks.products", *arguments)


@nox.session(name="bench-model")
def bench_model(session: nox.Session) -> None:
    """Time a 7B model with LoRA on an NVIDIA GPU. `-- --wheels DIR` times built wheels."""
    environment, arguments = _with_cuda_backend(session, "run")
    _add_model_libraries(environment)
    environment.module("benchmarks.model", *arguments)


@nox.session(name="bench-engine")
def bench_engine(session: nox.Session) -> None:
    """Time vLLM with and without the plugin: `-- awq awq+plugin`. It must be beside nox."""
    environment, arguments = _beside_vllm(session)
    environment.module("benchmarks.engine", *arguments)


@nox.session(name="bench-accuracy")
def bench_accuracy(session: nox.Session) -> None:
    """Compare a real model in vLLM with fp32, with and without the plugin. `-- MODEL`"""
    environment, arguments = _beside_vllm(session)
    environment.module("benchmarks.engine.accuracy", *arguments)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style with ruff and clang-format, and types with mypy."""
    environment = managed(session, "build", "lint")
    environment.run("ruff", "check")
    environment.run("ruff", "format", "--check")
    native = [
        os.path.join(folder, name)
        for top in ("benchmarks", "common", "packages", "tests")
        for folder, _, names in os.walk(top)
        for name in names
        if name.endswith(NATIVE_SUFFIXES)
    ]
    environment.run("clang-format", "--dry-run", "--Werror", *sorted(native))
    environment.run("mypy")


@nox.session
def derive(session: nox.Session) -> None:
    """Rewrite the tables of tiers and the stub for type checkers, after adding an op."""
    environment = managed(session).with_folder(wheels.source_of("kernels-common") / "src")
    environment.module("devtools.derived")


@nox.session
def build(session: nox.Session) -> None:
    """Write every wheel that this machine's toolchains allow into dist/."""
    environment = managed(session, "build")
    built = [wheels.build(environment, name) for name in wheels.ANYWHERE]
    if nvcc := cuda.find_nvcc():
        built.append(cuda.build(environment, nvcc))
    else:
        session.warn("Leaving out kernels-cuda: there is no nvcc. `nox -s build-cuda` fetches one.")
    if rocm.find():
        built.append(rocm.build(environment))
    else:
        session.warn("Leaving out kernels-rocm: there is no ROCm. `nox -s build-rocm` fetches it.")
    if xpu.find_icpx() and xpu.find_ocloc():
        built.append(xpu.build(environment))
    else:
        session.warn("Leaving out kernels-xpu: no icpx or ocloc. `nox -s build-xpu` fetches them.")
    wheels.publish(environment, built)


@nox.session(name="build-cuda")
def build_cuda(session: nox.Session) -> None:
    """Write the wheels of llm-kernels[cuda] into dist/, and test them as on a host with no GPU."""
    environment = managed(session, "build", "test")
    nvcc = cuda.find_nvcc() or cuda.fetch_nvcc(environment)
    backend = cuda.build(environment, nvcc)
    _publish_and_test(environment, "cuda", backend, *CUDA_WHEEL_TESTS, CUDACXX=str(nvcc))


@nox.session(name="check-cuda")
def check_cuda(session: nox.Session) -> None:
    """As build-cuda, but quicker: the kernels are not optimised, and their wheel is not kept."""
    environment = managed(session, "build", "test")
    nvcc = cuda.find_nvcc() or cuda.fetch_nvcc(environment)
    backend = cuda.build(environment, nvcc, None, "kernels-cuda", **cuda.unoptimised(nvcc))
    try:
        _publish_and_test(environment, "cuda", backend, *CUDA_WHEEL_TESTS, CUDACXX=str(nvcc))
    finally:
        (wheels.DIST / backend.name).unlink(missing_ok=True)


@nox.session(name="build-cuda12")
def build_cuda12(session: nox.Session) -> None:
    """As build-cuda, but of llm-kernels[cuda12], for drivers older than 580."""
    environment = managed(session, "build", "test")
    nvcc = cuda.need_nvcc_12(environment)
    backend = cuda.build(environment, nvcc, package="kernels-cuda12")
    _publish_and_test(environment, "cuda", backend, *CUDA_WHEEL_TESTS, CUDACXX=str(nvcc))


@nox.session(name="build-rocm")
def build_rocm(session: nox.Session) -> None:
    """Write the wheels of llm-kernels[rocm] into dist/, and inspect their GPU code."""
    environment = managed(session, "build", "test")
    backend = rocm.build(environment)
    tests = ("test_rocm.py", "test_rocm_probe.py")
    _publish_and_test(environment, "rocm", backend, *tests, ROCM_PATH=str(rocm.find()))


@nox.session(name="build-xpu")
def build_xpu(session: nox.Session) -> None:
    """Write the wheels of llm-kernels[xpu] into dist/, and inspect their GPU code."""
    environment = managed(session, "build", "test")
    icpx = xpu.need_icpx(environment)
    variables = xpu.runtime_variables(icpx) | {"ICPX": str(icpx)}
    _publish_and_test(environment, "xpu", xpu.build(environment), "test_xpu.py", **variables)


def _add_model_libraries(environment: Environment) -> None:
    """Only to the managed Python: in another's private folder, peft would bring a second torch."""
    if environment.python != Path(sys.executable):
        managed(environment.session, "model")


def _publish_and_test(
    environment: Environment, name: str, backend: Path, *tests: str, **variables: str
) -> None:
    """Runs these files of tests/wheels, after the tests of a host that lacks the device."""
    built = [*wheels.build_core(environment), backend]
    wheels.publish(environment, [*built, wheels.build(environment, "kernels")])
    installed = wheels.install(environment, name, built)
    paths = tuple(f"tests/wheels/{file}" for file in ("test_no_device.py", *tests))
    _pytest(installed, name, environment.session.posargs, paths, **variables)


def _test_on_gpu(environment: Environment, name: str, backend: Path) -> None:
    installed = wheels.install(environment, name, [*wheels.build_core(environment), backend])
    _pytest(installed, name, ["-m", "not model", *environment.session.posargs])


def _test_on_cpu(session: nox.Session, paths: tuple[str, ...]) -> None:
    environment = managed(session, "build", "test", "parallel", "model")
    built = [*wheels.build_core(environment), wheels.build(environment, "kernels-cpu")]
    wheels.audit(environment, built)
    environment = wheels.install(environment, "cpu", built)
    _pytest(environment, "cpu", session.posargs or BY_FILE, paths)
    if not session.posargs:
        # The small cases once more, on the kernels that older processors get.
        small = [*BY_FILE, "-m", SMALL]
        _pytest(environment, "cpu", small, LLM_KERNELS_CPU_ISA="baseline")
        if has_avx512():
            _pytest(environment, "cpu", small, KERNEL_TESTS, LLM_KERNELS_CPU_ISA="avx2")


def _with_format_tools(environment: Environment) -> Environment:
    alone = "--no-deps", "--no-build-isolation"
    for group, options in (("formats", ()), ("formats-alone", alone)):
        folder = CACHE / group
        arguments = "--quiet", "--upgrade", "--no-compile", "--target", str(folder), *options
        # AutoGPTQ has no wheel for a later Python than 3.11, and its kernels are not needed.
        environment.module("pip", "install", *arguments, *requirements(group), BUILD_CUDA_EXT="0")
        environment = environment.with_folder(folder)
    return environment


def _beside_vllm(session: nox.Session) -> tuple[Environment, list[str]]:
    if not find_spec("vllm"):
        session.error("The Python that runs nox must have vLLM 0.35 or 0.36")
    return _with_cuda_backend(session, "run")


def _with_cuda_backend(session: nox.Session, group: str) -> tuple[Environment, list[str]]:
    """Installs the backend for this machine's GPU. Also returns the arguments but `--wheels`."""
    parser = option_parser()
    parser.add_argument("--wheels", type=Path)
    options, arguments = parser.parse_known_args(session.posargs)
    architectures = cuda.local_architectures()
    if not architectures:
        session.error("No NVIDIA GPU or driver was found. `nox -s build-cuda` needs neither")
    if options.wheels:
        folder = Path(session.invoked_from, options.wheels)
        package = "kernels-cuda" if any(folder.glob("kernels_cuda-*")) else "kernels-cuda*"
        built = [wheels.find(session, folder, name) for name in (*wheels.CORE, package)]
        environment = for_device(session, "cuda", group)
    else:
        nvcc = cuda.find_nvcc()
        if nvcc is None:
            session.error("No nvcc on PATH or in CUDACXX. `nox -s build-cuda` fetches one")
        environment = for_device(session, "cuda", "build", group)
        built = [*wheels.build_core(environment), cuda.build(environment, nvcc, architectures)]
    return wheels.install(environment, "cuda", built), arguments


def _pytest(
    environment: Environment,
    backend: str,
    arguments: list[str],
    paths: tuple[str, ...] = BACKEND_TESTS,
    **variables: str,
) -> None:
    """Runs the tests in `paths`, unless the arguments name others."""
    environment.module("pytest", *selection(backend, paths), *arguments, **variables)
