"""A drop-in replacement for torch's loader: `from feedline.torch import DataLoader`."""

from feedline.interop.dataloader.loader import DataLoader

__all__ = ["DataLoader"]
