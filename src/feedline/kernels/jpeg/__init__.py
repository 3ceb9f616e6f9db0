"""Decoding windows of JPEGs. docs/architecture.md explains the method."""

from typing import TYPE_CHECKING

from feedline.core.imports import make_lazy_getattr

if TYPE_CHECKING:
    from feedline.kernels.jpeg import decode as decode
    from feedline.kernels.jpeg import headers as headers
else:
    __getattr__ = make_lazy_getattr(__name__)
