"""Fast AdaBoost, and exact round-by-round margins of any boosted classifier."""

import lazy_loader

from marginboost.legacy_pickles import register_former_modules

__version__ = "0.3.0"

# Names load on first use: NumPy, Numba and scikit-learn together take over a second to import.
# `__init__.pyi` lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_former_modules()
