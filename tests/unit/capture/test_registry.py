"""The table of backends."""

import importlib.util
import sys

import pytest

from gpumem_magic.capture.registry import BACKENDS, get_backend


@pytest.mark.parametrize("framework_module", BACKENDS)
def test_backend_module_exists(framework_module):
    assert importlib.util.find_spec(BACKENDS[framework_module].module_name)


@pytest.mark.parametrize("framework_module", BACKENDS)
def test_get_backend_does_not_import_the_framework(monkeypatch, framework_module):
    monkeypatch.delitem(sys.modules, framework_module, raising=False)
    assert get_backend(framework_module) is None
    assert framework_module not in sys.modules
