"""The commands that write files ahead of training: `convert`, `download`, `index` and `compile`."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from feedline.tools.cli.options import DataFlags, Encoding, Labels, Missing, check_output_file
from feedline.tools.cli.terminal import out, show_progress

_Split = StrEnum("_Split", ["train", "val", "test", "all"])
_Encoding = StrEnum("_Encoding", ["png", "jpeg", "jpg", "raw"])
_Executor = StrEnum("_Executor", ["auto", "threads", "processes", "ray"])


def _make_choice(help: str) -> Any:
    return typer.Option(case_sensitive=False, help=help)


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A dataset in any format that feedline opens.")
    ],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The MindRecord file to write.")],
    split: Annotated[_Split | None, _make_choice("By default each split, in files of its own.")] = None,
    shards: Annotated[int, typer.Option(help="How many files each split gets, written in parallel.")] = 1,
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
    labels: Labels = None,
    missing: Missing = None,
    encoding: Encoding = None,
) -> None:
    """Write a dataset as MindRecord, losing nothing unless asked.

    CIFAR, MNIST and image folders get the file names and fields of MindSpore's converters.

    \b
    Examples:
      feedline convert data cifar10.mindrecord
      feedline convert photos photos.mindrecord --shards 8 --resize 256 --encode jpeg
    """
    from feedline.tools.convert import plan_exports
    from feedline.tools.write_mindrecord import check_destination, write_exports

    target = check_destination(dest)
    image_encoding: Any = encode and encode.value.replace("jpg", "jpeg")
    executor_name: Any = executor.value
    data = DataFlags(labels=labels, missing=missing, encoding=encoding).to_data(source)
    exports = plan_exports(data, target.name, split and split.value, _parse_size(resize), image_encoding)
    with show_progress(f"Writing {target.name}", sum(len(export.source) for export in exports)) as advance:
        paths = write_exports(target, exports, shards, overwrite, executor_name, advance)
    for export, first, last in zip(exports, paths[::shards], paths[shards - 1 :: shards], strict=True):
        files = str(first) if shards == 1 else f"{first} to {last.name}"
        out.print(f"Wrote {len(export.source):,} rows ({', '.join(export.source.columns)}): {files}")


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
