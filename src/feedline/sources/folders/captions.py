"""Captions that lie beside their images, one text file to each."""

import os
import re
from collections.abc import Sequence

import numpy as np

from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec
from feedline.engine.pipeline import Pipeline
from feedline.engine.source import Table
from feedline.io.text import decode_text
from feedline.ops.step import StepId
from feedline.ops.transform import Transform
from feedline.sources.folders.table import StringArray
from feedline.sources.paths import Missing, refuse_missing
from feedline.sources.tree import File, Folder, read_file

CAPTION = "caption"
CAPTION_EXTENSIONS = ".txt", ".caption"

_FILES_SAMPLED, _BYTES_SAMPLED = 32, 4096
_WORD, _NUMBER = re.compile(r"[^\s,;:|()\[\]]+"), re.compile(r"-?\d*\.?\d+(e[-+]?\d+)?")
_NUMBERS_IN_A_BOX, _MIN_WORDS_PER_NUMBER = 4, 10


def are_captions(files: Sequence[File], encoding: str | None) -> bool:
    """Whether text files hold words, unlike the coordinates of YOLO, KITTI or DOTA, or a bare class number."""
    sample = (read_file(file.path, _BYTES_SAMPLED) for file in files[:: len(files) // _FILES_SAMPLED + 1])
    texts = [
        text
        for content in sample
        if (text := _WORD.findall(decode_text(content, encoding, errors="replace")))
    ]
    numbers, words = (
        sum(bool(_NUMBER.fullmatch(word)) for text in texts for word in text),
        sum(map(len, texts)),
    )
    return numbers < words and (
        numbers < _NUMBERS_IN_A_BOX * len(texts) or _MIN_WORDS_PER_NUMBER * numbers < words
    )


def find_captions(
    root: Folder, images: StringArray, suffix: str, missing: Missing
) -> tuple[list[int], StringArray]:
    """Return the rows that have a caption, and its path from `root`. `a.jpg` has `a.txt` or `a.jpg.txt`."""
    runs = root.join_image_paths(root.walk(), (suffix,))
    by_stem = {path[: len(path) - len(suffix)]: path for run in runs for path in run.split("\0")}
    paths = [by_stem.get(image) or by_stem.get(image.rpartition(".")[0]) for image in images]
    if not any(paths):
        raise FileNotFoundError(
            f"Looked for a {suffix} file beside each image in {root.path}, and found none."
        )
    problem = f"it has no {suffix} file beside it. Add its caption, or remove the image."
    absent = (image for image, path in zip(images, paths, strict=True) if not path)
    refuse_missing({os.path.join(root.path, image): problem for image in absent}, missing)
    return [row for row, path in enumerate(paths) if path], StringArray(filter(None, paths))


def read_captions(files: Table, encoding: str | None) -> Pipeline:
    """Return the one column `caption`, from a table whose column `image` has the text files."""
    return Pipeline(files, slots={CAPTION: "image"}).then(
        CAPTION, ReadText(encoding), StepId(0, "the caption")
    )


class ReadText(Transform):
    """Turns files' bytes into text, without the space round it."""

    encoding: str | None

    def spec(self, spec: Spec) -> Spec:
        return Spec(str)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        texts = np.empty(len(batch), object)
        for row, content in enumerate(batch):
            try:
                texts[row] = decode_text(content, self.encoding).strip()
            except DataError as error:
                raise RowError(row, str(error)) from None
        return texts
