"""What a format makes of a tree: the explicit call that would open it, and what that call accounts for."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from feedline.core.urls import redacted
from feedline.dataset.dataset import Dataset
from feedline.sources.tree import File, Folder


@dataclass(frozen=True)
class ReaderCall:
    """A call of a reader. As text, it is ready to paste."""

    name: str
    """The public function's. It is "open" for a format that has no other."""
    function: Callable[..., Dataset]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, function: Callable[..., Dataset], *arguments: Any, **options: Any) -> "ReaderCall":
        name = getattr(function, "__name__", "_")
        return cls("open" if name.startswith("_") else name, function, arguments, options)

    def with_options(self, **options: Any) -> "ReaderCall":
        """With those that the reader takes, and that differ from its defaults."""
        parameters = inspect.signature(self.function).parameters
        taken = {
            name: value
            for name, value in options.items()
            if name in parameters and value != parameters[name].default
        }
        return replace(self, options={**self.options, **taken})

    def run(self) -> Dataset:
        return self.function(*self.arguments, **self.options)

    def __str__(self) -> str:
        arguments = self.arguments[: -1 if self.arguments[-1] is None else None]
        shown = [
            *(repr(redacted(each) if isinstance(each, str) else each) for each in arguments),
            *(f"{name}={value!r}" for name, value in self.options.items()),
        ]
        return f"fl.{self.name}({', '.join(shown)})"


@dataclass(frozen=True)
class Reading:
    format: str
    call: ReaderCall
    folders: Collection[Folder] = ()
    """Every image below these is a row or a target, or is left out by a list."""
    files: Collection[File] = ()
    """Those that are read, or that the format knows to be about something else."""
    targets: Collection[Folder] = ()
    """Folders that are named for masks or other targets count only if they are in or below these."""
    splits: tuple[str, ...] | Callable[[], tuple[str, ...]] | None = None
    """Where the format's own files name its splits, those, or what lists them. The call then chooses among them."""
    is_listed: bool = False
    """A list says which images are rows, so other splits may share their folder."""
    doubt: str | None = None
    """Why `fl.open` must not choose it, though the user may."""
    offer: str | None = None
    """The call that a refusal shows, for a format whose only reader is `fl.open` of the same path."""

    def list_splits(self, *found: str) -> tuple[str, ...]:
        """Return the splits that the format's own files name, or else those that the finder has `found`."""
        return found if self.splits is None else self.splits() if callable(self.splits) else self.splits

    @property
    def has_targets(self) -> bool:
        return self.call.name in ("coco", "voc", "yolo", "mask_folder", "image_pairs")
