"""Operators on quantized tensors. Importing a family registers its integer kernels."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f".{_module.name}", __name__)
