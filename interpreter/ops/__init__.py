"""The operators, by family. Importing a module here enters its operators in the dispatch tables."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
