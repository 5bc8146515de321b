"""The case generators, with a module for each family of operators. Importing a module registers its generators."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f".{_module.name}", __name__)
