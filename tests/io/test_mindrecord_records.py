"""The MessagePack in MindRecord's records, against an independent library."""

import msgpack
import numpy as np
import pytest

import feedline as fl


def write(path, **columns):
    fl.write_mindrecord(fl.from_arrays(columns), path)
    return path


def replace(path, old, new):
    content = path.read_bytes()
    assert (content.count(old), len(old)) == (1, len(new))
    path.write_bytes(content.replace(old, new))


def test_records_have_the_usual_bytes(tmp_path):
    numbers = [0, 127, 128, -32, -33, 2**16, -(2**31) - 1, 2**63 - 1]
    texts = ["", "\u4e16", *("a" * length for length in (31, 32, 255, 256, 2**16, 1))]
    columns = {"n": np.array(numbers), "x": np.array(numbers) / 3, "text": np.array(texts)}
    path = write(tmp_path / "a", **columns, words=[np.array([text, "b"]) for text in texts])
    content = path.read_bytes()
    for row, text in enumerate(texts):
        assert msgpack.packb({name: column[row].item() for name, column in columns.items()}) in content
        assert msgpack.packb([text, "b"]) in content


def test_text_that_is_not_utf8_spoils_only_its_own_field(tmp_path):
    path = write(tmp_path / "a", n=np.arange(2), text=["fine", "spoilt"])
    replace(path, b"spoilt", b"spoil\xff")
    assert fl.mindrecord(path).keep("n").arrays()["n"].tolist() == [0, 1]
    with pytest.raises(fl.DataError, match="sample 1.*'text' is not UTF-8"):
        fl.mindrecord(path).arrays()


@pytest.mark.parametrize(
    "record",
    [{2**16: 7}, {"name": True}, {"name": None}, {"name": ""}, {"nome": 7}, ["name", 7], {b"nam": 7}],
    ids=str,
)
def test_a_record_of_the_wrong_form(tmp_path, record):
    path = write(tmp_path / "a", name=np.array([7]))
    replace(path, msgpack.packb({"name": 7}), msgpack.packb(record))
    with pytest.raises(fl.DataError, match="'name' is missing or damaged"):
        fl.mindrecord(path)[0]


@pytest.mark.parametrize("damaged", [b"\xdd\xff\xff\xff\xff\0", b"\x91\xa4wor\xff", b"\x91\xc4\x03wor"])
def test_a_damaged_list_of_text(tmp_path, damaged):
    path = write(tmp_path / "a", texts=[np.array(["word"])])
    replace(path, msgpack.packb(["word"]), damaged)
    with pytest.raises(fl.DataError, match="'texts' is missing or damaged"):
        fl.mindrecord(path)[0]
