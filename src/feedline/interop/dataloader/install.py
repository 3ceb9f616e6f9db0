"""Putting our DataLoader in place of torch's, for code that is not edited."""

import gc
import sys
from types import ModuleType

from feedline.interop.dataloader.loader import DataLoader, TorchLoader


def install(*, fuse: bool | None = None) -> None:
    """Make `torch.utils.data.DataLoader` be feedline's, from now on in this process.

    That includes the names that modules have already imported, their subclasses, and the loaders that exist.

    Args:
        fuse: The `fuse` of every loader that is given none. With False, all batches have torch's random numbers.
    """
    DataLoader.fuse = fuse
    if sys.modules[TorchLoader.__module__].DataLoader is DataLoader:
        return
    for subclass in TorchLoader.__subclasses__():
        if not issubclass(subclass, DataLoader):
            subclass.__bases__ = tuple(
                DataLoader if base is TorchLoader else base for base in subclass.__bases__
            )
    for value in gc.get_referrers(TorchLoader):
        if type(value) is TorchLoader:
            value.__class__ = DataLoader
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and not name.startswith("feedline."):
            namespace = object.__getattribute__(module, "__dict__")  # a lazy module would load itself
            namespace.update(
                {key: DataLoader for key, value in namespace.copy().items() if value is TorchLoader}
            )
