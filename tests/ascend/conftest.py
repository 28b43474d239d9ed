"""Tests of kernels-ascend on a host with no NPU. `nox -s test-ascend-host` runs them."""

import pytest
from ascend_host import driver


@pytest.fixture(autouse=True)
def cores_of_a_910b3():
    driver.stand_in(cube_cores=20, vector_cores=40)
    yield
    driver.stand_in()
