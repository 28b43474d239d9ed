"""The builds of torch and the GPUs that the ROCm wheel takes. `nox -s build-rocm` runs this."""

import pytest

import kernels_rocm
from kernels_common import native

from . import host

BUILD = native.build_of(host.library_of(kernels_rocm).parent)
GFX90A, GFX942, GFX1036, GFX1100, GFX1102 = 90010, 90402, 100306, 110000, 110002
VARIABLES = (
    *(f"{runtime}_VISIBLE_DEVICES" for runtime in ("ROCR", "HIP", "CUDA")),
    *(f"HSA_OVERRIDE_GFX_VERSION{node}" for node in ("", "_9", "_10", "_11")),
)
PROCESSORS = 9  # so that the GPUs' nodes do not sort as text


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up the driver's files for these GPUs, and a wheel for gfx90a, gfx942 and gfx1100."""
    build = BUILD | {"architectures": "gfx90a:xnack- gfx942 gfx1100"}
    monkeypatch.setattr(native, "build_of", lambda folder: build)
    monkeypatch.setattr(kernels_rocm, "_DRIVER", tmp_path / "kfd")
    monkeypatch.setattr(kernels_rocm, "_WSL_DRIVER", tmp_path / "dxg")
    monkeypatch.setattr(kernels_rocm._gpus, "_NODES", tmp_path / "nodes")
    monkeypatch.setattr(kernels_rocm._gpus, "_RENDER_NODES", tmp_path)
    host.pretend_torch(monkeypatch, hip="7.2.26015")

    def set_up(*gpus, **variables):
        (tmp_path / "kfd").touch()
        for index, version in enumerate([0] * PROCESSORS + list(gpus)):
            minor = 128 + index - PROCESSORS if version else 0
            (tmp_path / f"renderD{minor}").touch()
            node = tmp_path / "nodes" / str(index)
            node.mkdir(parents=True)
            (node / "properties").write_text(
                f"simd_count {96 if version else 0}\ngfx_target_version {version}\n"
                f"drm_render_minor {minor}\nunique_id {0xAB00 + minor}\n"
            )
        host.set_variables(monkeypatch, **dict.fromkeys(VARIABLES) | variables)

    return set_up


def unserved():
    return {
        index: text.rpartition("=")[2] for index, text in kernels_rocm.backend.unserved().items()
    }


# Of torch 2.10 on ROCm 7.0, and of torch 2.15 on ROCm 10.0.
@pytest.mark.parametrize("hip", ["7.0.51831", "7.15.26333"])
def test_it_takes_each_official_torch(machine, monkeypatch, hip):
    machine(GFX90A, GFX942, GFX1100)
    host.pretend_torch(monkeypatch, hip=hip)
    assert (kernels_rocm.backend.probe(), unserved()) == (None, {})


def test_it_refuses_another_major_version(machine, monkeypatch):
    machine(GFX942)
    host.pretend_torch(monkeypatch, hip="70.0.1")
    assert "a ROCm with HIP 70 and run: nox -s build-rocm" in kernels_rocm.backend.probe()


def test_it_wants_a_driver_and_trusts_wsl(machine, tmp_path):
    assert kernels_rocm.backend.probe().startswith("there is no AMD GPU driver")
    (tmp_path / "dxg").touch()
    assert kernels_rocm.backend.probe() is None


def test_the_reason_names_the_gpu_once_and_what_to_do(machine):
    machine(GFX1102, GFX1102)
    assert kernels_rocm.backend.probe() == (
        "kernels-rocm has no code for gfx1102, only for gfx90a:xnack- gfx942 gfx1100; "
        "rebuild it with PYTORCH_ROCM_ARCH=gfx1102"
    )


@pytest.mark.parametrize(
    ("variables", "expected", "loads"),
    [
        ({}, {0: "gfx1036", 2: "gfx1102"}, True),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, {}, True),
        ({"CUDA_VISIBLE_DEVICES": "2,2,0"}, {0: "gfx1102", 1: "gfx1036"}, False),
        ({"HIP_VISIBLE_DEVICES": "0,3,1"}, {0: "gfx1036"}, False),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1,0"}, {0: "gfx1102"}, True),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000ab82, 1"}, {0: "gfx1102"}, True),
        ({"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, {}, True),
        ({"HSA_OVERRIDE_GFX_VERSION_11": "11.0.0"}, {0: "gfx1036"}, True),
        (
            {"HSA_OVERRIDE_GFX_VERSION": "9.0.12", "HSA_OVERRIDE_GFX_VERSION_9": "9.0.10"},
            {1: "gfx90c", 2: "gfx90c"},
            True,
        ),
        ({"HSA_OVERRIDE_GFX_VERSION": "eleven"}, {}, True),
        ({"HIP_VISIBLE_DEVICES": ""}, {}, False),
        ({"ROCR_VISIBLE_DEVICES": "-1"}, {}, False),
    ],
)
def test_mixed_gpus_go_by_torchs_indices(machine, variables, expected, loads):
    machine(GFX1036, GFX1100, GFX1102, **variables)
    assert unserved() == expected
    assert (kernels_rocm.backend.probe() is None) == loads


def test_a_gpu_that_a_container_was_not_given_has_no_index(machine, tmp_path):
    machine(GFX942, GFX1100, GFX1102)
    (tmp_path / "renderD128").unlink()
    (tmp_path / "nodes/10/properties").unlink()
    assert unserved() == {0: "gfx1102"}
    (tmp_path / "renderD130").unlink()
    assert kernels_rocm.backend.probe().startswith("no AMD GPU is visible")
