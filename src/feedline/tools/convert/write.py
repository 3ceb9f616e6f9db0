"""Writing any dataset as MindRecord."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.errors import DataError, listing
from feedline.core.urls import is_url
from feedline.dataset.dataset import Dataset
from feedline.formats.mindrecord.header import Blueprint, TargetNote, shard_names
from feedline.formats.mindrecord.index import fields_to_index
from feedline.formats.mindrecord.schema import Schema
from feedline.loader.executors import Executor
from feedline.plan.source import Source
from feedline.sources.paths import PathLike
from feedline.sources.shards.mindrecord_search import Part
from feedline.sources.shards.mindrecord_targets import to_store
from feedline.sources.shards.shard import LocalShard
from feedline.tools.convert.shards import write_shards
from feedline.tools.convert.staging import staged

MOST_SHARDS = 1000

_REFUSED_BY_MINDSPORE = re.compile(r"""[\\:*?"<>|`&';]|^ | $""")
_SUFFIXES_OF_OTHER_FORMATS = re.compile(
    r"\.(parquet|parq|pq|arrow|feather|tar|tgz|gz|bz2|xz|zst|zip|tfrecords?|array_record|beton|lance|l?mdb|mds"
    r"|npy|npz|h5|hdf5|zarr|pt|pth|pkl|pickle|safetensors|csv|tsv|jsonl?|jpe?g|png|webp|tiff?)$",
    re.IGNORECASE,
)


def write_mindrecord(
    dataset: Dataset,
    path: PathLike,
    *,
    shards: int = 1,
    index_fields: str | Sequence[str] | None = None,
    overwrite: bool = False,
    executor: Executor = "auto",
) -> list[Path]:
    """Write files that both `fl.mindrecord` and MindSpore read, and return their paths.

    Rows keep their order, dtypes, shapes, class names and targets. Random steps draw afresh each time.

    Args:
        dataset: What to write. It is streamed, so it may be larger than memory.
        path: The file. Several shards add their numbers to its name.
        shards: From 1 to 1,000. They are written in parallel.
        index_fields: Columns of single numbers or text, which MindSpore can select rows by. By default
            those of integers and text.
        overwrite: Replace a dataset at `path`, once the new one is complete.
        executor: Where shards are written: "threads", "processes" or "ray".
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"dataset must be a feedline Dataset, not {type(dataset).__name__}. See fl.from_sequence"
        )
    indexed = (
        None if index_fields is None else checks.names("index_fields", index_fields) if index_fields else ()
    )
    target = destination(path)
    dataset._check_can_deliver(dataset.columns)
    pipeline, notes = to_store(dataset._pipeline, dataset._followers, {})
    output = Export(
        target.name,
        pipeline,
        dataset.classes,
        index_fields=indexed,
        targets=notes,
        category_ids=dataset.category_ids,
    )
    return write(target, [output], shards, overwrite, executor)


@dataclass(frozen=True)
class Export:
    """One dataset to write."""

    name: str
    source: Source
    classes: Sequence[str] | None
    description: str = "feedline"
    index_fields: Sequence[str] | None = None
    targets: Sequence[TargetNote] = ()
    category_ids: Sequence[int] | None = None

    def blueprint(self, shards: int) -> Blueprint:
        refuse_dicts(self.source.columns)
        schema, names = Schema.of_columns(self.source.columns), shard_names(self.name, shards)
        indexed = fields_to_index(schema, self.index_fields)
        return Blueprint(
            schema,
            self.description,
            self.classes,
            indexed,
            names,
            len(self.source),
            self.targets,
            self.category_ids,
        )


def destination(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {path!r}")
    if is_url(os.fspath(path)):
        raise ValueError(
            "MindRecord is written to a local or mounted folder, not a URL. Upload it afterwards"
        )
    target = Path(path).expanduser().absolute()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(
            f"{target} is a folder. Name a file in it, such as {target / 'data.mindrecord'}"
        )
    if found := _REFUSED_BY_MINDSPORE.search(target.name):
        raise ValueError(f"MindSpore cannot open a file named {target.name!r}. Leave out the {found[0]!r}")
    if found := _SUFFIXES_OF_OTHER_FORMATS.search(target.name):
        stem = _SUFFIXES_OF_OTHER_FORMATS.sub("", target.stem)  # as of .tar.gz
        raise ValueError(
            f"feedline writes only MindRecord, but {target.name!r} is the name of a {found[0]} file. "
            f"Name it {stem}.mindrecord, or write that format with its own library"
        )
    return target


def write(
    target: Path,
    outputs: Sequence[Export],
    shards: int,
    overwrite: bool,
    executor: Executor,
    advance: Callable[[int], None] = lambda rows: None,
) -> list[Path]:
    """All of the outputs, into the folder of `target`, or none of them."""
    if (shards := checks.whole_number("shards", shards, least=1)) > MOST_SHARDS:
        raise ValueError(f"shards must be at most {MOST_SHARDS}, as in MindSpore, not {shards}")
    checks.flag("overwrite", overwrite)
    checks.one_of("executor", executor, get_args(Executor))
    blueprints = [output.blueprint(shards) for output in outputs]

    def replaced() -> list[str]:
        names = [name for output in outputs for name in _in_the_way(target.parent, output.name, shards)]
        if names and not overwrite:
            raise FileExistsError(
                f"{target.parent} already holds {listing(names, 4)}. Choose another name, or replace them with "
                "overwrite=True (--overwrite)"
            )
        return names

    with staged(target, replaced) as folder:
        for output, blueprint in zip(outputs, blueprints, strict=True):
            write_shards(output.source, blueprint, folder, executor, advance)
    return [target.with_name(name) for blueprint in blueprints for name in blueprint.shard_names]


def _in_the_way(folder: Path, name: str, shards: int) -> list[str]:
    """Files with the new names, and the shards of a dataset that was written to this path before."""
    names = {*shard_names(name, shards)}
    for first in (name, f"{name}0", f"{name}00", f"{name}000"):
        with contextlib.suppress(DataError, OSError):
            listed = Part.of(LocalShard(folder / first)).header.shard_names
            if (first == name and len(listed) == 1) or [*listed] == shard_names(name, len(listed)):
                names.update([first] if first == name else listed)
    paths = [folder / f"{each}{suffix}" for each in sorted(names) for suffix in ("", ".db")]
    if folders := [path for path in paths if path.is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder, but a shard needs that name. Choose another")
    return [path.name for path in paths if os.path.lexists(path)]
