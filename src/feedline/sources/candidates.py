"""What a format proposes to `fl.open`: a call of its reader, and the files that the call accounts for."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from feedline.core.errors import redact_urls
from feedline.engine.dataset import Dataset
from feedline.sources.tree import File, Folder


@dataclass(frozen=True)
class ReaderCall:
    """A call of a reader, such as `fl.coco`, that has not been run yet. Its `str` is ready to paste."""

    name: str
    """The public function's name. It is "open" for a format that has no reader of its own."""
    function: Callable[..., Dataset]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_function(cls, function: Callable[..., Dataset], *arguments: Any, **options: Any) -> "ReaderCall":
        """Make a call that is named after `function`, or "open" if that is private."""
        name = getattr(function, "__name__", "_")
        return cls("open" if name.startswith("_") else name, function, arguments, options)

    def with_options(self, **options: Any) -> "ReaderCall":
        """Return a copy with those of `options` that the reader accepts and that differ from its defaults."""
        parameters = inspect.signature(self.function).parameters
        accepted = {
            name: value
            for name, value in options.items()
            if name in parameters and value != parameters[name].default
        }
        return replace(self, options={**self.options, **accepted})

    def run(self) -> Dataset:
        return self.function(*self.arguments, **self.options)

    def __str__(self) -> str:
        arguments = self.arguments[:-1] if self.arguments[-1] is None else self.arguments
        parts = [
            *(repr(redact_urls(value) if isinstance(value, str) else value) for value in arguments),
            *(f"{name}={value!r}" for name, value in self.options.items()),
        ]
        return f"fl.{self.name}({', '.join(parts)})"


@dataclass(frozen=True)
class Candidate:
    """One way to read one split. `fl.open` takes it only if it accounts for all of the split's files."""

    format: str
    call: ReaderCall
    folders: Collection[Folder] = ()
    """Every image below these is a row or a target, or is left out by a list.

    A format that its own files identify, such as CIFAR or Parquet, gives none and need account for nothing.
    """
    files: Collection[File] = ()
    """The files that are read, or that the format knows to be about something else."""
    target_folders: Collection[Folder] = ()
    """A folder that is named for masks or other targets is accounted for only if it is in or below these."""
    splits: tuple[str, ...] | Callable[[], tuple[str, ...]] | None = None
    """The splits that the format's own files name, or a function that lists them. None if folders name them."""
    is_listed: bool = False
    """Whether a list says which images are rows, so that other splits may share their folder."""
    has_targets: bool = False
    """Whether the rows have boxes, masks or target images."""
    reads_archives: bool = False
    """Whether the call works inside a zip or a tar."""
    ambiguity: str | None = None
    """Why `fl.open` must not choose this candidate, though the user may."""
    offer: str | None = None
    """The call to suggest in an error, where `call` is only `fl.open` of the same path again."""

    def list_splits(self, *default: str) -> tuple[str, ...]:
        """Return the splits that the format's own files name, or else `default`."""
        if self.splits is None:
            return default
        return self.splits() if callable(self.splits) else self.splits
