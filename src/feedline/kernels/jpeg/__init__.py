"""Decoding windows of JPEGs. docs/jpeg.md explains the method."""

from typing import TYPE_CHECKING

from feedline.core.imports import loading_at_first_use

if TYPE_CHECKING:
    from feedline.kernels.jpeg import decode as decode
    from feedline.kernels.jpeg import headers as headers
else:
    __getattr__ = loading_at_first_use(__name__)
