"""Temporal-difference learning as a native part of PyTorch.

Names load on first use, so the optimizers need only torch. ``__init__.pyi`` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
