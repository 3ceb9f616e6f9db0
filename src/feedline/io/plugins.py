"""The formats that other packages have registered with Pillow, as `pillow_heif.register_heif_opener` does."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

Openers: TypeAlias = Mapping[str, tuple[Callable[..., "ImageFile"], Callable[[bytes], Any] | None]]
"""For each format, its class of image and its test of a file's first bytes."""


def list_openers() -> Openers:
    """Return the registered formats that are not Pillow's own."""
    # If there is any plugin, it has imported Pillow.
    registered = getattr(sys.modules.get("PIL.Image"), "OPEN", {})
    return {
        name: opener for name, opener in [*registered.items()] if not opener[0].__module__.startswith("PIL.")
    }


def list_extensions() -> tuple[str, ...]:
    """Return the extensions of those formats."""
    if not (openers := list_openers()):
        return ()
    return tuple(
        extension for extension, name in [*sys.modules["PIL.Image"].EXTENSION.items()] if name in openers
    )


def register_openers(openers: Openers) -> None:
    """Register in this process what `list_openers` gave in another."""
    if openers:
        from PIL import Image

        for name, (factory, accepts) in openers.items():
            Image.register_open(name, factory, accepts)
