"""The tuning constants: blocks, batches, caches, and limits on maps and descriptors.

Each module here has `TINY`, a small value for each constant of one subject, by its dotted name. With those, a test's
little data crosses every boundary that real data crosses. Forked workers inherit them.
"""

import importlib
import pkgutil


def tiny_values():
    modules = (importlib.import_module(f"tuning.{each.name}") for each in pkgutil.iter_modules(__path__))
    return {name: value for module in modules for name, value in module.TINY.items()}
