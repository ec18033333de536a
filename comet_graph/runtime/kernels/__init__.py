"""Region kernels: operators with an explicit backward that run on a tile.

Generated models name these and their attributes, so kernels may be added but never renamed.
"""

import importlib
import pkgutil

from comet_graph.runtime.kernels.base import KERNELS, Kernel

__all__ = ["KERNELS", "Kernel"]

for _family in pkgutil.iter_modules(__path__):  # importing a file registers its kernels
    importlib.import_module(f"{__name__}.{_family.name}")
