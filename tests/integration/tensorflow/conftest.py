import importlib.util

import pytest


@pytest.fixture(scope="package", autouse=True)
def require_tensorflow():
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
