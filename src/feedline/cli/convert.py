"""feedline convert"""

import re
from enum import StrEnum
from typing import Annotated, Any

import typer

from feedline.cli.console import out, progress
from feedline.cli.options import Encoding, Labels, Missing, data_of

_Split = StrEnum("_Split", ["train", "val", "test", "all"])
_Encoding = StrEnum("_Encoding", ["png", "jpeg", "jpg", "raw"])
_Executor = StrEnum("_Executor", ["auto", "threads", "processes", "ray"])


def _choice(help: str) -> Any:
    return typer.Option(case_sensitive=False, help=help)


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A dataset in any format that feedline opens.")
    ],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The MindRecord file to write.")],
    split: Annotated[_Split | None, _choice("By default each split, in files of its own.")] = None,
    shards: Annotated[int, typer.Option(help="How many files each split gets, written in parallel.")] = 1,
    resize: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The shorter side, as in 256, or HEIGHTxWIDTH.")
    ] = None,
    encode: Annotated[
        _Encoding | None, _choice("How to store images. By default a photo's own bytes, or else PNG.")
    ] = None,
    executor: Annotated[_Executor, _choice("Where shards are written.")] = _Executor.auto,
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
    from feedline.tools.convert.outputs import outputs_for
    from feedline.tools.convert.write import destination, write

    target = destination(dest)
    form: Any = encode and encode.value.replace("jpg", "jpeg")
    where: Any = executor.value
    data = data_of(source, None, None, False, False, False, labels, missing, encoding)
    outputs = outputs_for(data, target.name, split and split.value, _size(resize), form)
    with progress(f"Writing {target.name}", sum(len(output.source) for output in outputs)) as advance:
        paths = write(target, outputs, shards, overwrite, where, advance)
    for output, first, last in zip(outputs, paths[::shards], paths[shards - 1 :: shards], strict=True):
        files = str(first) if shards == 1 else f"{first} to {last.name}"
        out.print(f"Wrote {len(output.source):,} rows ({', '.join(output.source.columns)}): {files}")


def _size(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (
        match := re.fullmatch(r"0*([1-9]\d{0,4})(?:\s*[x\u00d7, ]\s*0*([1-9]\d{0,4}))?", text.strip().lower())
    ):
        raise ValueError(f"--resize takes the shorter side, as in 256, or HEIGHTxWIDTH, not {text!r}")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])
