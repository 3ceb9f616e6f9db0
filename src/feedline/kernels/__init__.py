"""Numba loops. They check no bounds: whatever calls one has validated its indices.

Importing Numba takes most of a second, so callers write `kernels.window.paint(...)` and a module loads
when it is first touched.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from feedline.core.interrupts import uninterrupted

if TYPE_CHECKING:
    from feedline.kernels import boxes as boxes
    from feedline.kernels import cache as cache
    from feedline.kernels import colour as colour
    from feedline.kernels import files as files
    from feedline.kernels import interleave as interleave
    from feedline.kernels import jpeg_decode as jpeg_decode
    from feedline.kernels import jpeg_headers as jpeg_headers
    from feedline.kernels import jpeg_plan as jpeg_plan
    from feedline.kernels import mindrecord as mindrecord
    from feedline.kernels import mixing as mixing
    from feedline.kernels import orders as orders
    from feedline.kernels import png as png
    from feedline.kernels import policies as policies
    from feedline.kernels import random as random
    from feedline.kernels import resample as resample
    from feedline.kernels import retouch as retouch
    from feedline.kernels import rows as rows
    from feedline.kernels import stat as stat
    from feedline.kernels import table as table
    from feedline.kernels import taps as taps
    from feedline.kernels import tar as tar
    from feedline.kernels import views as views
    from feedline.kernels import virtual as virtual
    from feedline.kernels import window as window
else:

    def __getattr__(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        with uninterrupted():  # half of Numba cannot be imported again
            return importlib.import_module(f"{__name__}.{name}")
