import io
import tarfile

import numpy as np
import pytest
from support import ROOT

from feedline import DataError
from feedline.io import tar

FORMS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
FILES = [
    (f"{key}.{extension}", f"{extension}{number}".encode() * 97 * number)
    for number, key in enumerate(["a", "x.y/bé", f"{'d' * 120}/{'n' * 90}", "./c"])
    for extension in ("jpg", "seg.png")
]


def packed(files, form=tarfile.PAX_FORMAT, **fields):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=form) as archive:
        for name, content in files:
            member = tarfile.TarInfo(name).replace(mtime=0)
            member.size = len(content)
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


def unpacked(content, index=None):
    index = index or tar.build_index(np.frombuffer(content, np.uint8))
    assert ((index.sizes >= 0) & (index.starts + index.sizes <= len(content))).all()
    return [
        (f"{index.key(row)}.{extension}", content[start : start + index.sizes[column, row]])
        for row in range(len(index))
        for column, extension in enumerate(index.extensions)
        if (start := index.starts[column, row])
    ]


def resealed(content, at):
    content[at + 148 : at + 156] = b" " * 8
    content[at + 148 : at + 155] = b"%06o\0" % sum(content[at : at + 512])
    return bytes(content)


@pytest.mark.parametrize("form", FORMS)
def test_reads_what_tarfile_writes(form):
    assert unpacked(packed(FILES, form)) == FILES


def test_a_walk_can_pause_inside_a_sample(monkeypatch):
    monkeypatch.setattr(tar, "_MEMBERS_AT_ONCE", 3)
    assert unpacked(packed(FILES)) == FILES


def test_sizes_in_the_forms_used_above_8_gib():
    binary = bytearray(packed([("a.bin", b"x" * 700)], tarfile.GNU_FORMAT))
    binary[124:136] = b"\x80" + (700).to_bytes(11)
    pax = bytearray(packed([("a.bin", b"x" * 700)], pax_headers={"size": "700"}))
    pax[1024 + 124 : 1024 + 136] = b"0" * 11 + b"\0"
    assert unpacked(resealed(binary, 0)) == unpacked(resealed(pax, 1024)) == [("a.bin", b"x" * 700)]


def test_leaves_out_what_is_no_sample():
    extras = [(name, b"?") for name in ("README", ".DS_Store", "d/._a.jpg", "__meta__/a.json", "v1.0/notes")]
    folder = packed([("v1.0", b"")], type=tarfile.DIRTYPE)
    assert unpacked(folder + packed(extras) + packed([("a.JPG", b"1")])) == [("a.jpg", b"1")]


def test_files_of_one_sample_may_lie_apart():
    assert unpacked(packed(FILES[::2] + FILES[::-2])) == FILES


def test_a_key_that_comes_again_is_another_sample():
    files = [("a.jpg", b"1"), ("a.cls", b"2"), ("b.jpg", b"3"), ("a.jpg", b"4"), ("a.cls", b"5")]
    assert unpacked(packed(files)) == files


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<html>", "HTML"),
        (b"\x1f\x8b" + b"x" * 999, "compressed"),
        (b"x" * 999, "not a tar"),
        (packed(FILES)[:2000], "cut short"),
        (packed(FILES)[:1024], "cut short"),
        (packed(FILES).replace(b"./c.jpg", b"./d.jpg"), "header at byte .* is damaged"),
        (packed([("a.jpg", b"1"), ("a.JPG", b"2")]), "'a.jpg' twice"),
        (packed([("a.jpg", b"")], type=tarfile.LNKTYPE), "'a.jpg' is a link"),
        (packed([("a.jpg", b"")], pax_headers={"GNU.sparse.major": "1"}), "sparse"),
        (packed([("a" * 5000 + ".jpg", b"")]), "longer than 4,096"),
        (packed([(f"a.{number}.jpg", b"") for number in range(257)]), "more than 256 extensions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(content, message):
    with pytest.raises(DataError, match=message):
        unpacked(content)


def test_a_stored_index_of_version_1_is_read_and_a_damaged_one_is_not(tmp_path):
    stored, content = ROOT / "tests/stored/tar-index-v1.npz", packed(FILES, tarfile.USTAR_FORMAT)
    index = tar.TarIndex.load(stored, len(content))
    assert index is not None
    assert unpacked(content, index) == FILES
    assert tar.TarIndex.load(stored, 2000) is None
    many = tar.build_index(np.frombuffer(packed([(f"{n:0999}.a", b"") for n in range(20)]), np.uint8))
    many.save(path := tmp_path / "index")
    path.write_bytes(path.read_bytes().replace(b"(19980,)", b"(10980,)"))  # NumPy alone reads that many
    assert tar.TarIndex.load(path, 2**30) is None
