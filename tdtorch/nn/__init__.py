"""Critics with a secondary head, and bounded policies, alone or as populations."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
