import pytest

pytest.register_assert_rewrite(f"{__package__}.compare", f"{__package__}.rig")

from .rig import Rig  # noqa: E402


@pytest.fixture
def rig(device, request):
    options = map(request.config.getoption, ("data_on_cpu", "in_order"))
    return Rig(device, request.node.name, *options)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Most tests loop over many cases, so a failure says which call came last."""
    try:
        return (yield)
    except Exception as error:
        rig = pyfuncitem.funcargs.get("rig")
        if rig is None or rig.last_call is None:
            raise
        raise AssertionError(f"{error}\nlast call: {rig.last_call}") from error
