"""`from feedline.torch import DataLoader`, in place of torch's."""

from feedline.interop.dataloader import DataLoader

__all__ = ["DataLoader"]
