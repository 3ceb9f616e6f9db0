"""The files of datasets. They give rows that fit their columns' specs, or an error that names a file."""

import contextlib
import gzip
import io
import json
import pickle
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
from fuzzing import damage
from support import ROOT, noise
from support.guards import guarded
from support.mindrecords import FIXTURES
from support.shards import write_tar

import feedline as fl
from feedline.io.pickle import loads
from feedline.io.tar import is_tar
from feedline.sources.shards import shard


def pickles():
    value = {
        "data": noise(2, 3),
        b"labels": [np.int64(1), 2.5, 2**70, None, (True, b"")],
        "names": np.array(["a", "bc"]),
        "columns": np.asfortranarray(noise(2, 3).astype(">f4")),
    }
    return [pickle.dumps(each, protocol) for protocol in range(2, 6) for each in (value, [noise(5000)])]


def read_pickle(content):
    loads(content)


def cifars():
    planes, labels = noise(2, 3072), [3, 9]
    records = np.column_stack([labels, labels, planes]).astype(np.uint8)
    ten = {
        "data_batch_1": {b"data": planes, b"labels": labels},
        "batches.meta": {"label_names": [*"abcdefghij"]},
    }
    hundred = {"train": {"data": planes, "fine_labels": labels, "coarse_labels": np.array(labels)}}
    return [
        {"data_batch_1.bin": records[:, 1:].tobytes(), "batches.meta.txt": "\n".join("abcdefghij").encode()},
        {"train.bin": records.tobytes()},
        *(
            {name: pickle.dumps(value, protocol) for name, value in files.items()}
            for files in (ten, hundred)
            for protocol in (2, 5)
        ),
    ]


def archives():
    records = {"batches/data_batch_1.bin": bytes([3]) * 3073 * 2}
    plain = write_tar(Path("a.tar"), records.items()).read_bytes()
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        for name, content in records.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return [{"a.tar": plain}, {"a.tar.gz": gzip.compress(plain, mtime=0)}, {"a.zip": zipped.getvalue()}]


def mnists():
    arrays = {"train-images-idx3-ubyte": noise(3, 28, 28), "train-labels-idx1-ubyte": np.uint8([1, 9, 0])}
    plain = {
        name: np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes()
        for name, array in arrays.items()
    }
    return [  # level 0 leaves the header open to damage
        plain,
        *(
            {f"{name}.gz": gzip.compress(each, level, mtime=0) for name, each in plain.items()}
            for level in (0, 6)
        ),
    ]


def read_folder(files):
    damage.write(files)
    with naming_a_file():
        dataset = fl.open(Path.cwd())
        read_columns(dataset)
    assert dataset.classes is None or dataset.arrays()["label"].max(initial=0) < len(dataset.classes)


def mindrecords():
    paths = FIXTURES / "all_types.mindrecord", *sorted((ROOT / "tests/stored").glob("*.mindrecord"))
    return [path.read_bytes() for path in paths]


def damage_mindrecord(content, chance):
    length = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:length])
    match chance.randrange(5):
        case 0:
            return damage.to_bytes(content, chance)
        case 1 | 2:
            text = json.dumps(damage.to_tree(header, chance), separators=(",", ":")).encode()
            return len(text).to_bytes(8, "little") + text + content[8 + len(text) :]
    page = chance.choice(header["page"])
    start = header["header_size"] + page["page_id"] * header["page_size"]
    return damage.to_bytes(content, chance, range(start, start + page["page_size"]), keep_length=True)


def read_mindrecord(content):
    Path("a.mindrecord").write_bytes(content)
    with naming_a_file(), mock.patch.object(shard, "map_array", _before_a_guard_page):
        read_columns(fl.mindrecord("a.mindrecord"))


def _before_a_guard_page(path):
    """These kernels follow raw addresses, which Numba cannot check. So a read past the file's end must crash."""
    return guarded(np.fromfile(path, np.uint8))


def tars():
    keys = ["a", "x.y/b\u00e9", f"{'d' * 120}/{'n' * 90}", "./c"]
    files = [(f"{key}.{kind}", b"12" * size) for key in keys for kind, size in (("cls", 1), ("a.txt", 300))]
    forms = tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
    return [write_tar(Path("a.tar"), files, form).read_bytes() for form in forms]


def damage_tar(content, chance):
    """Mostly to a header's fields or the records after it, under a checksum that is made right again."""
    if chance.random() < 0.2:
        return damage.to_bytes(content, chance)
    at = chance.choice([at for at in range(0, len(content), 512) if is_tar(content[at : at + 512])])
    content = bytearray(content)
    for place in chance.choices([*range(12), *range(124, 136), *[156] * 6, 257, 345, *range(512, 524)], k=2):
        content[at + place] = chance.choice(b"\0\x80\xff 0179xgLS./=\n")
    content[at + 148 : at + 156] = b" " * 8
    content[at + 148 : at + 155] = b"%06o\0" % sum(content[at : at + 512])
    return bytes(content)


def read_tar(content):
    Path("a.tar").write_bytes(content)
    with naming_a_file():
        read_columns(fl.webdataset("a.tar"))
        read_columns(fl.open("a.tar"))


def read_columns(dataset):
    """Each by itself, so that damage to one does not shield the rest. Rows of differing shapes make no batch."""
    refusal = None
    for name, spec in dataset.columns.items():
        try:
            column = dataset.keep(name)
            rows = [row[name] for row in column] if None in spec.shape else column.arrays()[name]
        except fl.DataError as error:
            refusal = error
            continue
        assert len(rows) == len(dataset)
        for row in rows:
            assert isinstance(row, dict) or all(
                fixed in (None, n) for fixed, n in zip(spec.shape, np.shape(row), strict=True)
            )
    if refusal:
        raise refusal


@contextlib.contextmanager
def naming_a_file():
    try:
        yield
    except fl.DataError as error:
        if Path.cwd().name not in str(error):
            raise AssertionError("the error names no file") from error
        raise
