import functools
import textwrap

import pytest

pytest.register_assert_rewrite(f"{__package__}.sites")

from . import backends, sites  # noqa: E402


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    sources = (sites.SOURCES[name] for name in sites.PURE)
    return sites.build_wheels(tmp_path_factory.mktemp("wheels"), *sources)


@pytest.fixture(scope="session")
def folder_with(tmp_path_factory, wheels):
    """Returns a folder in which pip has installed our package, or the backend, of that name."""

    @functools.cache
    def folder_with(name):
        wheel = wheels.get(name) or sites.write_wheel(
            tmp_path_factory.mktemp("wheel"),
            f"vendor_{name}",
            "2.5",
            backends.SOURCES[name],
            f"[llm_kernels.backends]\n{name} = vendor_{name}:backend\n",
        )
        return sites.install(tmp_path_factory.mktemp(name), wheel)

    return folder_with


class Host:
    """A Python that sees torch, llm-kernels and the given folders, and nothing else of ours."""

    def __init__(self, folders, program):
        self.folders, self.program = folders, program

    def run(self, code, **variables):
        return sites.python(self.folders, "-c", textwrap.dedent(code), **variables)

    def output(self, code, **variables):
        return sites.output_of(self.run(code, **variables))

    def command(self, *arguments, **variables):
        return sites.python(self.folders, self.program, *arguments, **variables)


@pytest.fixture(scope="session")
def host_with(tmp_path_factory, folder_with):
    dependencies = sites.link_dependencies(tmp_path_factory.mktemp("dependencies"))

    def host_with(*names, folders=()):
        installed = map(folder_with, (*names, "llm-kernels", "kernels-common"))
        program = folder_with("llm-kernels") / "bin" / "llm-kernels"
        return Host([*folders, *installed, dependencies], program)

    return host_with
