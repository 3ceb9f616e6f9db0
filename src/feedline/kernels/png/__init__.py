"""Decoding windows of PNGs. docs/reference/transforms.md says which kinds.

The order and the CRC of every chunk are always checked. So are the compressed data and the filter types, down to the
window's last row. If that is the image's last row, so are the length and the Adler-32. A file that fails a check is
left to Pillow.
"""

from typing import TYPE_CHECKING

from feedline.core.imports import make_lazy_getattr

if TYPE_CHECKING:
    from feedline.kernels.png import decode as decode
    from feedline.kernels.png import headers as headers
else:
    __getattr__ = make_lazy_getattr(__name__)
