"""Which frequencies a neural network learns, and how soon.

`__init__.pyi` lists the public names. Each is imported when it is first used, so that importing
the package loads no JAX.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
