"""`from feedline.torch import DataLoader`, in place of torch's."""

from feedline.switch.dataloader import DataLoader

__all__ = ["DataLoader"]
