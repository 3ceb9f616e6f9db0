"""Files that only save time. Whatever happens to them, the rows stay right."""

import functools
import io
import tarfile
from pathlib import Path

import numpy as np
from fuzzing import damage
from support import assert_same
from support.mindrecords import every_kind, numbered
from support.shards import write_tar

import feedline as fl
from feedline.io.tar import TarIndex, build_index

_LARGE_ROWS = numbered(6, size=20_000)  # the .db of small ones is not looked at
_MEMBERS = [(f"{key}.{kind}", key.encode()) for key in ("a", "bb", "ccc") for kind in ("jpg", "cls")]


def mindrecord_indexes():
    fl.write_mindrecord(_LARGE_ROWS, "a")
    return [damage.files_in(".")]


def damage_db(files, chance):
    used = [place for place, byte in enumerate(files["a.db"]) if byte]
    return files | {"a.db": damage.to_bytes(files["a.db"], chance, used, keep_length=chance.random() < 0.8)}


def read_beside_db(files):
    damage.write(files)
    assert_same(fl.mindrecord("a").arrays(), _LARGE_ROWS.arrays())


def tar_indexes():
    content = write_tar(Path("a.tar"), _MEMBERS, tarfile.USTAR_FORMAT).read_bytes()
    index = build_index(np.frombuffer(content, np.uint8))
    index.save(Path("index"))
    return [(Path("index").read_bytes(), len(content), index)]


def damage_tar_index(sample, chance):
    """To its bytes, or to the dtype or shape of one array in a sound file."""
    content, size, index = sample
    if chance.random() < 0.7:
        return damage.to_bytes(content, chance, range(len(content))), size, index
    fields = dict(np.load(io.BytesIO(content)))
    array = fields[name := chance.choice(sorted(fields.keys() - {"version"}))]
    fields[name] = chance.choice(
        [array[:-1], array[None], array[0], np.zeros(array.shape), array.astype("S")]
    )
    np.savez(out := io.BytesIO(), **fields)
    return out.getvalue(), size, index


def read_tar_index(sample):
    content, size, index = sample
    Path("index").write_bytes(content)
    if (loaded := TarIndex.load(Path("index"), size)) is None:
        return "rebuilt"
    assert_same(vars(loaded), vars(index))
    return "read"


@functools.cache
def _plain():
    dataset = every_kind().keep(["image", "label", "photo", "boxes", "1/caption", "words", "content"])
    return dataset, list(dataset)


def caches():
    list(_plain()[0].cache("cache"))
    # Without its journal a cache is not trusted, and no damage would be read.
    return [
        {path: content for path, content in damage.files_in("cache").items() if not path.endswith(".lock")}
    ]


def read_cache(files):
    damage.write(files)
    dataset, rows = _plain()
    assert_same(list(dataset.cache("cache")), rows)
    return "read" if files.items() <= damage.files_in("cache").items() else "rebuilt"
