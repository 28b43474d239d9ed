"""Each check of a native wheel fails on a small library with that fault, and on no other."""

import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from devtools.audit import audit

TAG = f"py3-none-linux_{platform.machine()}"


def compiled(path, calls=(), *flags):
    """A library that calls these functions and exports nothing."""
    declarations = "".join(f"void {name}(void);" for name in calls)
    body = "".join(f"{name}();" for name in calls)
    source = f"{declarations} __attribute__((constructor)) static void run(void) {{ {body} }}"
    command = ["cc", "-shared", "-fPIC", "-fno-builtin", "-o", path, "-xc", "-", "-xnone"]
    subprocess.run([*command, "-Wl,--no-as-needed", *flags], input=source, text=True, check=True)
    return path


@pytest.fixture
def wheel_with(tmp_path):
    def wheel_with(*, backend="cpu", calls=(), needs=(), flags=(), bundled=(), tag=TAG):
        package = f"kernels_{backend}"
        needed = [compiled(tmp_path / name, (), f"-Wl,-soname,{name}") for name in needs]
        stable = ("getpid", "aoti_torch_get_data_ptr", "torch_parallel_for")
        library = compiled(tmp_path / f"lib{package}.so", (*stable, *calls), *flags, *needed)
        path = tmp_path / f"{package}-1-{tag}.whl"
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(library, f"{package}/{library.name}")
            for name in bundled:
                archive.write(library, name)
        return path

    return wheel_with


@pytest.mark.parametrize(
    "sound",
    [
        {"needs": ["libtorch.so", "libtorch_cpu.so"]},
        {"backend": "rocm", "needs": ["libamdhip64.so.7"], "calls": ["hipLaunchKernel"]},
        {"backend": "xpu", "needs": ["libsycl.so.9"], "calls": ["_ZN4sycl3_V15queue4waitEv"]},
    ],
)
def test_a_sound_wheel_passes(wheel_with, sound):
    assert audit(wheel_with(**sound))[1] == []


UNSTABLE = "uses symbols outside torch's stable ABI"
STRANGERS = "needs libraries that torch does not bring"


@pytest.mark.parametrize(
    ("flaw", "fault"),
    [
        ({"calls": ["_ZN3c1010TensorImpl4sizeEl"]}, f"{UNSTABLE}: _ZN3c1010TensorImpl4sizeEl"),
        # Stable, but only from torch 2.11 on.
        ({"calls": ["torch_from_blob"]}, f"{UNSTABLE}: torch_from_blob"),
        ({"calls": ["hipLaunchKernel"]}, f"{UNSTABLE}: hipLaunchKernel"),
        (
            {"calls": ["PyErr_Clear", "_Py_Dealloc"]},
            "uses Python's C API: PyErr_Clear, _Py_Dealloc",
        ),
        ({"needs": ["libtorch_python.so"]}, f"{STRANGERS}: libtorch_python.so"),
        ({"needs": ["libcudart.so.13"]}, f"{STRANGERS}: libcudart.so.13"),
        # The name that auditwheel gives to a library that it copies in.
        ({"backend": "xpu", "needs": ["libsycl-1a2b.so.9"]}, f"{STRANGERS}: libsycl-1a2b.so.9"),
        ({"bundled": ["kernels_cpu.libs/runtime"]}, "bundles: kernels_cpu.libs/runtime"),
        ({"flags": ["-Wl,--enable-new-dtags,-rpath,/build/lib"]}, "has an rpath: /build/lib"),
        ({"flags": ["-Wl,--disable-new-dtags,-rpath,$ORIGIN"]}, "has an rpath: $ORIGIN"),
        ({"flags": ["-Wl,--defsym,launch=0"]}, "exports symbols: launch"),
        ({"tag": TAG.replace("py3-none", "cp311-cp311")}, "is not tagged py3-none"),
        (
            {"tag": "py3-none-linux_riscv64"},
            f"is not tagged for {platform.machine()}, which its library needs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_flaw_is_found(wheel_with, flaw, fault):
    assert audit(wheel_with(**flaw))[1] == [fault]


def test_the_command_reports_on_every_wheel_and_fails_if_one_does(wheel_with, tmp_path):
    empty = tmp_path / "kernels_xpu-1-py3-none-any.whl"
    zipfile.ZipFile(empty, "w").close()
    command = [sys.executable, "-m", "devtools.audit", empty, tmp_path / "absent", wheel_with()]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "FAILED, 0.00 MB\n  has no library kernels_xpu/libkernels_xpu.so\n" in done.stdout
    assert "absent: FAILED, not checked\n  [Errno 2]" in done.stdout
    assert f"kernels_cpu-1-{TAG}.whl: ok" in done.stdout
