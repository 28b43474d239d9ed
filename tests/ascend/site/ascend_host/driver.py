"""What Triton and the launch code ask of CANN's driver before a kernel runs."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from kernels_ascend import _launch

TARGET = GPUTarget("npu", "Ascend910B3", 0)


def stand_in(cube_cores=2, vector_cores=3):
    """The defaults are few enough to be quick, and for small inputs to make programs loop."""
    properties = {"num_aicore": cube_cores, "num_vectorcore": vector_cores}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGET,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    _launch._properties.cache_clear()
