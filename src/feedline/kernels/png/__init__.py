"""Decoding windows of PNGs. docs/jpeg.md says which, and what is checked."""

from typing import TYPE_CHECKING

from feedline.core.extras import loading_at_first_use

if TYPE_CHECKING:
    from feedline.kernels.png import decode as decode
    from feedline.kernels.png import headers as headers
    from feedline.kernels.png import libdeflate as libdeflate
    from feedline.kernels.png import samples as samples
else:
    __getattr__ = loading_at_first_use(__name__)
