"""True-accept rate at a guaranteed false-accept rate. Only the names that `__init__.pyi` lists are public."""

import lazy_loader

# Importing torch takes seconds and Lightning more, so each name loads when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
