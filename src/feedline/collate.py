"""Ways for `Loader(collate=...)` to batch images of differing sizes."""

from feedline.loader.collate import Pad

__all__ = ["Pad"]
