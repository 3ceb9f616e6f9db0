"""`fl.write_webdataset` and `fl.write_parquet`: shards that other libraries read, with feedline's notes in them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from feedline.batch.context import make_seed
from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.progress import show_progress_if_slow
from feedline.core.spec import Spec
from feedline.engine.arrays import ArraysTable
from feedline.engine.dataset import Dataset
from feedline.engine.probe import spread_rows
from feedline.engine.rows import find_shared_images
from feedline.engine.source import Source
from feedline.engine.targets import find_undecoded
from feedline.engine.wrappers import Selected
from feedline.loader.executors import Executor
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.targets import Mask
from feedline.sources.names import SPLITS, check_split
from feedline.sources.paths import PathLike
from feedline.sources.shards import manifest
from feedline.sources.shards.manifest import ManifestEntry
from feedline.sources.shards.notes import Notes, StoredColumn, flatten_targets
from feedline.sources.shards.table import IMAGE_NUMBER
from feedline.tools.converted import Conversion, Converted
from feedline.tools.export import (
    ROWS_MEASURED,
    ShardWriter,
    WriteOptions,
    check_dataset,
    check_local_path,
    count_chunk_rows,
)
from feedline.tools.parquet_format import ParquetFormat
from feedline.tools.staging import stage_files
from feedline.tools.tar_format import TarFormat

Encoding: TypeAlias = Literal["png", "jpeg", "raw"]
FormatName: TypeAlias = Literal["webdataset", "parquet"]

UNSPLIT_NAME = "data"
_SHARD_BYTES = 256 * 2**20
_MAX_SHARDS = 99_999
_EXTENSIONS = {"webdataset": "tar", "parquet": "parquet"}


def write_webdataset(
    dataset: Dataset,
    folder: PathLike,
    *,
    split: str | None = None,
    shards: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    encode: Encoding | None = None,
    overwrite: bool = False,
    executor: Executor = "auto",
) -> list[Path]:
    """Write tar shards that `fl.open`, `webdataset` and Hugging Face's `datasets` read, and return their paths.

    A sample is its image, `cls` for its label, `txt` for its caption, and `json` for its objects and other small
    columns. The folder also gets `feedline.manifest`. Random steps draw afresh each time.

    Args:
        dataset: The dataset to write. It is streamed, so it may be larger than memory.
        folder: A local or mounted folder. Other files in it are left alone.
        split: "train", "val" or "test", which begins the files' names, so that splits can share the folder. By default
            they begin with "data".
        shards: The number of files, from 1. By default there is one for about every 256 MiB.
        shuffle: Whether to write the rows in a random order, as readers that stream need.
        seed: An int from 0 up, which decides that order.
        encode: How to store uint8 images: "png", "jpeg" at quality 95, or "raw" as arrays. By default a file that no
            step has changed is copied as it is, and other pixels become PNG.
        overwrite: Whether to replace this split's shards, once the new ones are complete.
        executor: Where shards are written: "auto", "threads", "processes" or "ray".
    """
    return _write(
        "webdataset", dataset, folder, split, encode, WriteOptions(shards, overwrite, executor, shuffle, seed)
    )


def write_parquet(
    dataset: Dataset,
    folder: PathLike,
    *,
    split: str | None = None,
    shards: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    encode: Encoding | None = None,
    overwrite: bool = False,
    executor: Executor = "auto",
) -> list[Path]:
    """Write Parquet files that `fl.open` and Hugging Face's `datasets` read, and return their paths.

    Images and masks are `Image` features, labels are a `ClassLabel` with the class names, and objects are a struct of
    lists. Random steps draw afresh each time.

    Args:
        dataset: The dataset to write. It is streamed, so it may be larger than memory.
        folder: A local or mounted folder. Other files in it are left alone.
        split: "train", "val" or "test", which begins the files' names, so that splits can share the folder. By default
            they begin with "data".
        shards: The number of files, from 1. By default there is one for about every 256 MiB.
        shuffle: Whether to write the rows in a random order, as readers that stream need.
        seed: An int from 0 up, which decides that order.
        encode: How to store uint8 images: "png", "jpeg" at quality 95, or "raw" as arrays. By default a file that no
            step has changed is copied as it is, and other pixels become PNG.
        overwrite: Whether to replace this split's shards, once the new ones are complete.
        executor: Where shards are written: "auto", "threads", "processes" or "ray".
    """
    return _write(
        "parquet", dataset, folder, split, encode, WriteOptions(shards, overwrite, executor, shuffle, seed)
    )


class NotedRows(NamedTuple):
    """The columns as they are to be stored, and the notes from which they can be restored."""

    source: Source
    notes: Notes


def prepare_rows(dataset: Dataset, encoding: Encoding | None) -> NotedRows:
    """Choose how to store each column. Files are decoded only if `encoding` asks for that."""
    pipeline, targets = dataset._pipeline, dataset._image_targets
    if not len(pipeline):
        raise DataError("The dataset has no rows, so there is nothing to write")
    if dataset._targets and not targets:
        raise ValueError(
            f"Targets are stored as those of 'image'. Rename {dataset._image_name!r} back to that"
        )
    refuse_dicts(pipeline.columns)
    conversions: dict[str, Conversion] = {}
    decoders: dict[str, Decode] = {}
    for name, spec in dataset.columns.items():
        files, decode = find_undecoded(pipeline, name)
        if name in targets and isinstance(targets[name].target, Mask):
            if encoding != "raw" and spec.dtype in (np.uint8, np.uint16) and len(spec.shape) == 2:
                conversions[name] = "mask png"
        elif decode and not (decode.reduce or encoding):
            pipeline, decoders[name] = pipeline.with_slots({name: files}), decode
            if targets and spec.dtype == np.uint8:
                conversions[name] = decode
        elif (
            spec.dtype == np.uint8 and spec.layout == "HWC" and spec.shape[2] in (1, 3) and encoding != "raw"
        ):
            conversions[name], decoders[name] = (
                encoding or "png",
                Decode("L" if spec.shape[2] == 1 else "RGB"),
            )
    if encoding in ("png", "jpeg") and not decoders:
        raise DataError(
            f"encode needs HWC images of uint8 with 1 or 3 channels, but the dataset is {dataset!r}"
        )
    masks = {name: pipeline.columns[name] for name in conversions if conversions[name] == "mask png"}
    pipeline, stored_targets = flatten_targets(pipeline, targets, masks)
    if (shared := find_shared_images(pipeline)) is not None:
        pipeline = pipeline.join(ArraysTable({IMAGE_NUMBER: shared}))
    if "path" in pipeline.columns and pipeline.columns["path"] == Spec(str):
        # Shards get published, and an absolute path would tell of the writer's machine.
        paths = (file for table in pipeline.tables() for file in table.list_files() or ())
        folders = {folder for folder in {*map(os.path.dirname, paths)} if os.path.isabs(folder)}
        conversions["path"] = Path(os.path.commonpath(folders)) if folders else "file name"
    source = Converted(
        pipeline, {name: (name, conversions.get(name, "unchanged")) for name in pipeline.columns}
    )
    columns = {
        name: StoredColumn.from_spec(spec, decoders.get(name)) for name, spec in source.columns.items()
    }
    for name, spec in source.columns.items():
        if spec.dtype.kind not in "biufSU" or (spec.dtype.kind == "S" and spec != ENCODED):
            raise DataError(
                f"{name!r} is {spec}, which shards cannot hold. Cast it, or leave it out with keep"
            )
    return NotedRows(source, Notes(columns, dataset.classes, dataset.category_ids, stored_targets))


def write_splits(
    format_name: FormatName,
    folder: Path,
    splits: Mapping[str, NotedRows],
    options: WriteOptions,
    advance: Callable[[int], None],
) -> dict[str, list[Path]]:
    """Write every split into a folder, or none of them, and return the paths of each one's shards."""
    extension, old_manifest = _EXTENSIONS[format_name], folder / manifest.FILE_NAME
    is_ours = re.compile(rf"({'|'.join(splits)})-\d{{5}}-of-\d{{5}}\.{extension}").fullmatch

    def list_replaced() -> list[str]:
        names = sorted(path.name for path in folder.iterdir() if is_ours(path.name))
        options.check_may_replace(folder, names)
        return names + [manifest.FILE_NAME] * (extension == "tar" and old_manifest.is_file())

    names: dict[str, list[str]] = {}
    with stage_files(folder / extension, list_replaced) as stage:
        entries: list[ManifestEntry] = []
        for split, (source, notes) in splits.items():
            seed = make_seed()
            sample = Selected(source, spread_rows(len(source), ROWS_MEASURED))
            format = (TarFormat if extension == "tar" else ParquetFormat).from_sample(notes, sample)
            row_bytes = format.make_encoder(sample, seed)(range(len(sample))).nbytes // len(sample)
            count = min(options.shards or -(-row_bytes * len(source) // _SHARD_BYTES) or 1, len(source))
            if count > _MAX_SHARDS:
                raise ValueError(f"shards must be at most {_MAX_SHARDS:,}, not {count:,}")
            names[split] = format.names = [
                f"{split}-{number:05}-of-{count:05}.{extension}" for number in range(count)
            ]
            rows, chunk_rows = options.order_rows(source), count_chunk_rows(row_bytes)
            writer: ShardWriter[Any, Any] = ShardWriter(
                rows, format, stage, count, seed, chunk_rows, options.executor
            )
            entries += filter(None, writer.run(advance))
        if entries:
            earlier = (
                manifest.decode(old_manifest.read_bytes(), str(old_manifest))
                if old_manifest.is_file()
                else []
            )
            entries += [
                entry for entry in earlier if not is_ours(entry.name) and (folder / entry.name).is_file()
            ]
            (stage / manifest.FILE_NAME).write_bytes(
                manifest.encode(sorted(entries, key=lambda entry: entry.name))
            )
    return {split: [folder / name for name in split_names] for split, split_names in names.items()}


def check_folder(folder: PathLike) -> Path:
    """Check that shards can be written into this folder, and return it as an absolute path."""
    target = check_local_path("folder", folder)
    if not target.is_dir() and (target.exists() or target.suffix.lower()[1:] in _EXTENSIONS.values()):
        raise NotADirectoryError(f"Shards are written into a folder, but {target} is, or is named as, a file")
    return target


def _write(
    format_name: FormatName,
    dataset: Dataset,
    folder: PathLike,
    split: str | None,
    encoding: Encoding | None,
    options: WriteOptions,
) -> list[Path]:
    check_dataset(dataset)
    target = check_folder(folder)
    name = UNSPLIT_NAME if split is None else checks.require_choice("split", str(check_split(split)), SPLITS)
    if encoding is not None:
        checks.require_choice("encode", encoding, get_args(Encoding))
    splits = {name: prepare_rows(dataset, encoding)}
    with show_progress_if_slow(
        f"feedline is writing shards into {target}.", "Writing", len(dataset)
    ) as advance:
        return write_splits(format_name, target, splits, options, advance)[name]
