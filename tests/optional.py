"""Optional libraries, and the pytest marks that skip the tests that require them."""

from importlib import import_module
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest


def import_optional(name):
    """Return the module and a skip mark. If it is absent, a mock lets parameter lists be built."""
    is_installed = find_spec(name) is not None
    mark = pytest.mark.skipif(not is_installed, reason=f"{name} is not installed")
    return import_module(name) if is_installed else MagicMock(), mark


catboost, requires_catboost = import_optional("catboost")
imblearn, requires_imblearn = import_optional("imblearn")
onnxruntime, requires_onnxruntime = import_optional("onnxruntime")
