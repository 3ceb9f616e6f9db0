"""A drop-in replacement for torch's loader: `from feedline.torch import DataLoader`, or `python -m feedline.torch`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.interop.dataloader.install import install
    from feedline.interop.dataloader.loader import DataLoader

__all__ = ["DataLoader", "install"]


def __getattr__(name: str) -> Any:
    # `python -m feedline.torch` imports this before a script that may set variables which torch reads on import.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from feedline.interop.dataloader import install

    return getattr(install, name)


def __dir__() -> list[str]:
    return __all__
