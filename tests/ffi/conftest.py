import pytest

from tljax import ffi


@pytest.fixture(autouse=True)
def no_earlier_error():
    ffi.clear_error()
