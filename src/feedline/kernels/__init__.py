"""Numba loops. They check no bounds: whatever calls one has validated its indices and buffers.

Importing Numba takes most of a second, so callers write `kernels.rects.draw_crops(...)` and a module loads
when it is first touched.

Throughout, an `int` that stands for memory is a raw address, and `at` is an offset into an array or an address.
Groups of items lie end to end in one array: with `starts`, group n is `items[starts[n] : starts[n + 1]]`.
"""

from typing import TYPE_CHECKING

from feedline.core.imports import make_lazy_getattr

if TYPE_CHECKING:
    from feedline.kernels import any_dtype as any_dtype
    from feedline.kernels import box_blur as box_blur
    from feedline.kernels import calls as calls
    from feedline.kernels import color as color
    from feedline.kernels import files as files
    from feedline.kernels import floats as floats
    from feedline.kernels import generic as generic
    from feedline.kernels import hashing as hashing
    from feedline.kernels import jpeg as jpeg
    from feedline.kernels import layouts as layouts
    from feedline.kernels import libdeflate as libdeflate
    from feedline.kernels import lzw as lzw
    from feedline.kernels import masks as masks
    from feedline.kernels import mindrecord as mindrecord
    from feedline.kernels import mixing as mixing
    from feedline.kernels import objects as objects
    from feedline.kernels import paint as paint
    from feedline.kernels import parsing as parsing
    from feedline.kernels import pixels as pixels
    from feedline.kernels import png as png
    from feedline.kernels import progressive as progressive
    from feedline.kernels import random as random
    from feedline.kernels import recompress as recompress
    from feedline.kernels import rects as rects
    from feedline.kernels import resize as resize
    from feedline.kernels import rows as rows
    from feedline.kernels import sums as sums
    from feedline.kernels import tar as tar
    from feedline.kernels import unzip as unzip
    from feedline.kernels import views as views
else:
    __getattr__ = make_lazy_getattr(__name__)
