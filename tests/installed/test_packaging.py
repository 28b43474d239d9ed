"""Versions, pins and extras; building from sdists and git; the short name."""

import email
import subprocess
import sys
import tarfile
import zipfile

import pytest
from packaging.requirements import Requirement

from llm_kernels import __version__

from . import sites

EXTRAS = ["ascend", "cpu", "cuda", "cuda12", "rocm", "xpu"]


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def sdists(tmp_path_factory):
    def build(source):
        folder = tmp_path_factory.mktemp("sdist")
        code = f"from scikit_build_core.build import build_sdist; build_sdist({str(folder)!r})"
        subprocess.run([sys.executable, "-c", code], cwd=source, check=True)
        return next(folder.iterdir())

    return {name: build(source) for name, source in sites.SOURCES.items()}


def metadata_of(sdist):
    with tarfile.open(sdist) as archive:
        path = f"{sdist.name.removesuffix('.tar.gz')}/PKG-INFO"
        return email.message_from_binary_file(archive.extractfile(path))


@pytest.mark.parametrize("name", sites.SOURCES)
def test_one_version_and_exact_pins(sdists, name):
    metadata = metadata_of(sdists[name])
    assert (metadata["Name"], metadata["Version"]) == (name, __version__)
    needs = map(Requirement, metadata.get_all("Requires-Dist"))
    pins = {str(need.specifier) for need in needs if "kernels" in need.name}
    assert pins == (set() if name == "kernels-common" else {f"=={__version__}"})


@pytest.mark.parametrize(
    ("name", "target"), [("llm-kernels", "kernels-{}"), ("kernels", "llm-kernels[{}]")]
)
def test_extras(sdists, name, target):
    metadata = metadata_of(sdists[name])
    assert metadata.get_all("Provides-Extra") == EXTRAS
    for extra in EXTRAS:
        need = Requirement(f"{target.format(extra)}=={__version__}; extra == '{extra}'")
        assert need in map(Requirement, metadata.get_all("Requires-Dist"))


@pytest.mark.parametrize("name", sorted(sites.SOURCES.keys() - set(sites.PURE)))
def test_a_backends_sdist_holds_the_shared_sources(sdists, name):
    with tarfile.open(sdists[name]) as archive:
        files = {member.name.partition("/")[2] for member in archive if member.isfile()}
        assert [member.name for member in archive if member.issym()] == []
    shared = [path for top in ("csrc", "cmake") for path in sites.ROOT.glob(f"common/{top}/**/*.*")]
    assert shared
    assert {str(path.relative_to(sites.ROOT)) for path in shared} <= files


def test_sdists_give_the_same_wheels(sdists, wheels, tmp_path):
    rebuilt = sites.build_wheels(tmp_path, *(sdists[name] for name in sites.PURE))
    for name in sites.PURE:
        assert contents(rebuilt[name]) == contents(wheels[name])


def test_a_git_url_gives_the_same_wheel(wheels, tmp_path):
    repository = sites.commit_sources(tmp_path / "repository")
    url = f"git+{repository.as_uri()}#subdirectory=packages/llm-kernels"
    built = sites.build_wheels(tmp_path / "wheels", url)
    assert contents(built["llm-kernels"]) == contents(wheels["llm-kernels"])


@pytest.mark.parametrize(
    "first", ["import kernels", "import kernels.compat.vllm", "from kernels.compat import sglang"]
)
def test_the_short_name_has_everything(host_with, first):
    code = f"""
        {first}
        import torch, kernels, llm_kernels
        from kernels.compat import sglang, vllm
        from llm_kernels import compat

        for short, long in ((kernels, llm_kernels), (vllm, compat.vllm), (sglang, compat.sglang)):
            assert short.__all__ == long.__all__
            assert all(getattr(short, name) is getattr(long, name) for name in long.__all__)
        print(kernels.__version__, kernels.moe_sum(torch.ones(1, 5, 1)).item())
    """
    assert host_with("kernels", "right").output(code) == f"{__version__} 5.0\n"
