"""The commands that write files ahead of training: `convert`, `download`, `index` and `compile`."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from feedline.tools.cli.options import DataFlags, check_output_file, with_data_flags
from feedline.tools.cli.terminal import out, show_progress

_Split = StrEnum("_Split", ["train", "val", "test", "all"])
_Format = StrEnum("_Format", ["mindrecord", "webdataset", "parquet"])
_Encoding = StrEnum("_Encoding", ["png", "jpeg", "jpg", "raw"])
_Executor = StrEnum("_Executor", ["auto", "threads", "processes", "ray"])


def _make_choice(help: str) -> Any:
    return typer.Option(case_sensitive=False, help=help)


@with_data_flags
def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A dataset in any format that feedline opens.")
    ],
    dest: Annotated[
        str,
        typer.Argument(metavar="DEST", help="The MindRecord file to write, or the folder of other shards."),
    ],
    format: Annotated[_Format, _make_choice("What to write.")] = _Format.mindrecord,
    split: Annotated[_Split | None, _make_choice("By default each split, in files of its own.")] = None,
    shards: Annotated[
        int | None,
        typer.Option(
            help="How many files each split gets. By default 1 of MindRecord, or else one for 256 MiB."
        ),
    ] = None,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Write the rows in a random order.")] = False,
    seed: Annotated[int, typer.Option(help="Decides that order.")] = 0,
    resize: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The shorter side, as in 256, or HEIGHTxWIDTH.")
    ] = None,
    encode: Annotated[
        _Encoding | None, _make_choice("How to store images. By default a photo's own bytes, or else PNG.")
    ] = None,
    executor: Annotated[_Executor, _make_choice("Where shards are written.")] = _Executor.auto,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace DEST, once all is written.")
    ] = False,
    *,
    flags: DataFlags,
) -> None:
    """Write a dataset as MindRecord, tar shards or Parquet, losing nothing unless asked.

    As MindRecord, CIFAR, MNIST and image folders get the file names and fields of MindSpore's converters.

    \b
    Examples:
      feedline convert data cifar10.mindrecord
      feedline convert photos photos.mindrecord --shards 8 --resize 256 --encode jpeg
      feedline convert photos shards --format webdataset --shuffle
    """
    from feedline.tools import write_mindrecord, write_shards
    from feedline.tools.convert import plan_exports, plan_shards
    from feedline.tools.export import WriteOptions

    names: Any = encode and encode.value.replace("jpg", "jpeg"), executor.value, format.value
    encoding, executor_name, format_name = names
    options = WriteOptions(shards, overwrite, executor_name, shuffle, seed)
    data, choices = flags.to_data(source), (split and split.value, _parse_size(resize), encoding)
    if format == _Format.mindrecord:
        if data.mode != "RGB":
            raise ValueError(
                "MindRecord does not keep --mode. Leave it out, or pass --format webdataset or parquet"
            )
        target = write_mindrecord.check_destination(dest)
        exports = plan_exports(data, target.name, *choices)
        sources = [export.source for export in exports]
        with show_progress(f"Writing {target.name}", sum(map(len, sources))) as advance:
            written = write_mindrecord.write_exports(target, exports, options, advance)
    else:
        target, splits = write_shards.check_folder(dest), plan_shards(data, *choices)
        sources = [rows.source for rows in splits.values()]
        with show_progress(f"Writing {target.name}", sum(map(len, sources))) as advance:
            written = [*write_shards.write_splits(format_name, target, splits, options, advance).values()]
    for rows, paths in zip(sources, written, strict=True):
        files = str(paths[0]) if len(paths) == 1 else f"{paths[0]} to {paths[-1].name}"
        out.print(f"Wrote {len(rows):,} rows ({', '.join(rows.columns)}): {files}")


def download(
    name: Annotated[str, typer.Argument(metavar="NAME", help="cifar10, cifar100, mnist or fashion_mnist.")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to put it.")] = Path("data"),
    split: Annotated[str, typer.Option(help="train, test or all.")] = "all",
) -> None:
    """Download a dataset, unless it is there already. An interrupted download goes on where it stopped.

    Set FEEDLINE_MIRROR to a URL to try a server of your own first.

    \b
    Examples:
      feedline download cifar10
      feedline download mnist ~/datasets --split test
    """
    from feedline.sources.classic.cifar import cifar10, cifar100
    from feedline.sources.classic.downloads import PUBLISHED
    from feedline.sources.classic.mnist import fashion_mnist, mnist

    readers = {
        _normalize_name(reader.__name__): reader for reader in (cifar10, cifar100, mnist, fashion_mnist)
    }
    if not (reader := readers.get(_normalize_name(name))):
        raise ValueError(f"NAME must be one of {', '.join(PUBLISHED)}, not {name!r}")
    dataset = reader(folder, split, download=True)
    out.print(f"{PUBLISHED[reader.__name__].title} is in {folder}: {len(dataset):,} images")


def index(
    shards: Annotated[str, typer.Argument(metavar="SHARDS", help="A folder, pattern or URL of tar shards.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="Write it here, and not in the shards' folder."),
    ] = None,
) -> None:
    """Write feedline.manifest beside tar shards, so that they open without being read.

    \b
    Examples:
      feedline index s3://bucket/shards
      feedline index 'https://example.org/train-{0000..0146}.tar' --output feedline.manifest
    """
    from feedline.tools.index import write_manifest

    path, entries = write_manifest(
        shards, output and check_output_file(output, (".manifest",)), show_progress
    )
    out.print(f"Wrote {path}: {sum(entry.rows for entry in entries):,} samples in {len(entries):,} shard(s)")


def compile(
    cpu: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="x86-64-v2, x86-64-v3 (AVX2), x86-64-v4 (AVX-512) or generic."),
    ] = None,
) -> None:
    """Compile all kernels now, so that no run waits for them.

    They are for this very processor, or with --cpu for any that has that level. NUMBA_CACHE_DIR chooses the folder.

    \b
    Examples:
      feedline compile
      feedline compile --cpu x86-64-v3
    """
    from feedline.tools.compile import compile_all

    with show_progress("compiling kernels", None):
        folder = compile_all(cpu)
    out.print(f"The kernels for {cpu or 'this processor'} are in {folder}")


def _parse_size(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"0*([1-9]\d{0,4})(?:\s*[x\u00d7, ]\s*0*([1-9]\d{0,4}))?", text.strip().lower())
    if not match:
        raise ValueError(f"--resize takes the shorter side, as in 256, or HEIGHTxWIDTH, not {text!r}")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _normalize_name(name: str) -> str:
    """Drop case and punctuation, so that `Fashion-MNIST` matches `fashion_mnist`."""
    return "".join(filter(str.isalnum, name.lower()))
