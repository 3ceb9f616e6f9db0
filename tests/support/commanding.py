"""Running the commands as a user does, on small datasets."""

import json
import sys
from typing import NamedTuple

import pytest
from PIL import Image
from support import noise

from feedline.tools.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Commands:
    """A base for tests: `self.feedline(...)` runs a command in `tmp_path`."""

    @pytest.fixture(autouse=True)
    def _in_own_folder(self, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        self._patch, self._capture = monkeypatch, capsys

    def feedline(self, *arguments):
        self._patch.setattr(sys, "argv", ["feedline", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Done(exit.value.code, *self._capture.readouterr())


def write_images(top, images):
    """For each name an array, the bytes of the file, or the seed of some noise."""
    for name, content in images.items():
        (path := top / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            Image.fromarray(noise(13, 17, 3, seed=content) if isinstance(content, int) else content).save(
                path
            )
    return top


def write_cifar(top, rows=6):
    """Gives the records of each split."""
    top.mkdir()
    records = noise(6, rows, 3073)
    records[..., 0] %= 10
    for name, batch in zip([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], records, strict=True):
        batch.tofile(top / f"{name}.bin")
    return {"train": records[:5].reshape(-1, 3073), "test": records[5]}
