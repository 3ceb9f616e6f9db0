"""Options for `Loader(collate=...)`, which batches images of differing sizes and their objects."""

from feedline.loader.collate import Pad

__all__ = ["Pad"]
