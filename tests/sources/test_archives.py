import pickle
import shutil
import struct
import subprocess
import tarfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_same
from support.shards import picture, write_tar

import feedline as fl
from feedline import kernels
from feedline import transforms as T
from feedline.sources.open import survey

PETS = ["éland/1.png", "cat/cat.10.jpg", "cat/cat.2.jpg", "cat/young/b.JPG", "dog/a b.png", "dog/z.jpg"]
JUNK = ["__MACOSX/cat/._1.jpg", "cat/.hidden.jpg", "@eaDir/1.jpg"]
LAYOUTS = {
    "classes": [*PETS, *JUNK],
    "wrapped": [f"pets/{name}" for name in PETS],
    "splits": [*(f"train/{name}" for name in PETS), "val/dog/1.png", "val/éland/2.jpg"],
    "no wrapper": ["cat/0.jpg", "cat/young/1.jpg", "cat/old/2.jpg"],
    "wrapped splits": [*(f"pets/train/{name}" for name in PETS), "pets/val/dog/1.png", "pets/val/cat/2.jpg"],
}


def files(names):
    return [
        (name, picture(seed, "PNG" if "png" in name else "JPEG", (67 + seed, 91)))
        for seed, name in enumerate(names)
    ]


def write_zip(path, pairs, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in pairs:
            archive.writestr(name, content)
    return path


def unpacked(folder, pairs):
    for name, content in pairs:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def seen(path, split=None):
    with warnings.catch_warnings(record=True, action="always") as caught:
        dataset = fl.open(path, split)
    rows = [dataset[row] for row in range(len(dataset))]
    told = [str(each.message).replace(str(path), "").replace(path.name, "") for each in caught]
    return (
        dataset.classes,
        told,
        [(row["image"].tobytes(), row.get("label"), Path(row["path"]).relative_to(path)) for row in rows],
    )


@pytest.mark.parametrize("form", ["zip", "tar"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_archive_opens_as_its_folder(tmp_path, layout, form):
    folder = unpacked(tmp_path / "extracted", files(LAYOUTS[layout]))
    if layout == "classes":
        (folder / "bird").mkdir()  # an empty class, which shifts the labels
        (folder / "cat/notes.txt").touch()
    packed = Path(shutil.make_archive(str(tmp_path / "packed"), form, folder))
    assert survey(packed).splits == survey(folder).splits
    for split in None, *survey(folder).splits:
        (*ours, rows), (*theirs, expected) = seen(packed, split), seen(folder, split)
        if form == "tar":  # which keeps its own order
            rows, expected = sorted(rows), sorted(expected)
        assert (ours, rows) == (theirs, expected)


def test_as_other_programs_write_them(tmp_path, monkeypatch):
    pairs = files(PETS)
    expected = seen(unpacked(tmp_path / "pets", pairs))
    windows = [(name.replace("/", "\\"), content) for name, content in pairs]
    assert seen(write_zip(tmp_path / "windows.zip", windows)) == expected
    assert seen(write_zip(tmp_path / "stored.zip", pairs, zipfile.ZIP_STORED)) == expected
    plain = [(name.replace("é", "@@"), content) for name, content in pairs]
    mac = write_zip(tmp_path / "mac.zip", plain)  # UTF-8 with no flag to say so
    mac.write_bytes(mac.read_bytes().replace(b"@@land", "éland".encode()))
    assert seen(mac) == expected
    assert seen(write_tar(tmp_path / "gnu.tar", [*pairs[1:], pairs[0]], tarfile.GNU_FORMAT)) == expected
    if shutil.which("zip"):  # through a pipe, so that sizes follow the data
        made = subprocess.run(
            ["zip", "-qr", "-", "."], cwd=tmp_path / "pets", capture_output=True, check=True
        )
        (tmp_path / "piped.zip").write_bytes(made.stdout)
        assert seen(tmp_path / "piped.zip") == expected
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    assert seen(write_zip(tmp_path / "64.zip", pairs)) == expected
    monkeypatch.setattr(kernels.unzip, "IS_LINKED", False)
    assert seen(tmp_path / "windows.zip") == seen(tmp_path / "stored.zip") == expected


@pytest.mark.parametrize("write", [write_zip, write_tar])
def test_batches_json_pickles_and_caches(tmp_path, write, monkeypatch):
    def batch(dataset, **options):
        steps = dataset.keep(["image", "label"]).map(T.RandomResizedCrop(17))
        (only,) = fl.Loader(steps, 6, shuffle=True, seed=1, **options)
        return only

    monkeypatch.setattr("feedline.io.archive.ZippedFiles._read", None)  # the kernel reads them all
    pairs = files([*PETS[1:], PETS[0]])  # in the folder's order, since a tar keeps its own
    expected = batch(fl.open(unpacked(tmp_path / "pets", pairs)))
    dataset = fl.open(path := write(tmp_path / "pets.bin", pairs))
    for same in (
        fl.from_json(dataset.to_json()),
        pickle.loads(pickle.dumps(dataset)),
        dataset.cache(tmp_path / "c"),
    ):
        assert_same(batch(same), expected)
    assert_same(batch(dataset, fuse=False, workers=0), expected)
    if write is write_zip:
        assert_same(batch(dataset, executor="processes", workers=1), expected)
    write(path, files(PETS[::-1]))
    with pytest.raises(fl.DataError, match="has changed"):
        dataset[0]
    assert_same(fl.open(path).cache(tmp_path / "c")[0], fl.open(path)[0])


def test_a_folder_inside(tmp_path):
    path = write_zip(tmp_path / "a.zip", files(LAYOUTS["splits"]))
    assert fl.open(path / "val").classes == fl.image_folder(path / "val").classes == ["cat", "dog", "éland"]
    assert fl.image_folder(path / "val/dog", mode="raw")[0]["image"].shape == (73, 91, 3)
    with pytest.raises(FileNotFoundError, match="holds 'train', 'val'"):
        fl.open(path / "test")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damage_costs_one_row(tmp_path, method):
    path = write_zip(tmp_path / "a.zip", files(PETS), method)
    content = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        content[archive.getinfo("cat/cat.2.jpg").header_offset + 2000] ^= 1
    path.write_bytes(content)
    with pytest.raises(fl.DataError, match=r"sample 1 .*a.zip/cat/cat.2.jpg.*checksum"):
        fl.image_folder(path, decode=False).arrays()
    with warnings.catch_warnings(action="ignore"):
        (batch,) = fl.Loader(fl.open(path).map(T.Resize((5, 5))), 6, on_error="skip")
    assert batch["label"].tolist() == [0, 0, 1, 1, 2]


def last_entry_with(path, offset, form, value):
    content = bytearray(path.read_bytes())
    struct.pack_into(form, content, content.rindex(b"PK\1\2") + offset, value)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("offset", "form", "value", "message"),
    [
        (8, "<H", 1, "encrypted.*Extract"),
        (10, "<H", zipfile.ZIP_LZMA, "not compressed with deflate.*Extract"),
        (24, "<I", 400 << 20, "expands to more than"),
        (24, "<I", 3 << 30, "over 1 GiB"),
        (42, "<I", 0, "overlap"),
    ],
)
def test_refused_zips(tmp_path, offset, form, value, message):
    path = last_entry_with(write_zip(tmp_path / "a.zip", files(PETS)), offset, form, value)
    for opens in fl.open, fl.image_folder:
        with pytest.raises(fl.DataError, match=f"a.zip.*{message}"):
            opens(path)


def test_nothing_is_inflated_past_its_stated_size(tmp_path):
    path = write_zip(tmp_path / "a.zip", [*files(PETS), ("éland/9.jpg", bytes(1 << 22))])
    with pytest.raises(fl.DataError, match="damaged"):
        fl.image_folder(last_entry_with(path, 24, "<I", 100), decode=False)[6]


@pytest.mark.parametrize("write", [write_zip, write_tar])
@pytest.mark.parametrize("name", ["../x/1.jpg", "cat/../../1.jpg", "cat\\..\\1.jpg", "C:/x/1.jpg"])
def test_no_name_leads_outside(tmp_path, write, name):
    with pytest.raises(fl.DataError, match="leads out"):
        fl.image_folder(write(tmp_path / "a", files([*PETS, name])))


def test_links_are_not_followed(tmp_path):
    folder = unpacked(tmp_path / "pets", files(PETS))
    (folder / "dog/link.jpg").symlink_to(folder / "dog/z.jpg")
    path = shutil.make_archive(str(folder), "tar", folder)
    with pytest.raises(fl.DataError, match="link.jpg"):
        fl.open(path)
    assert len(fl.open(path, missing="skip")) == len(PETS)


@pytest.mark.parametrize(
    ("images", "texts"),
    [
        (["set/images/1.png", "set/masks/1.png"], {}),
        (["lr/1.png", "hr/1.png"], {}),
        (
            ["train/1.png", "valid/1.png"],
            {"train/_annotations.coco.json": '{"images": [{"file_name": "1.png"}]}'},
        ),
        (["images/1.png", "images/2.png"], {"labels/1.txt": "0 .5 .5 .1 .1"}),
        (["logo.png"], {"train.parquet": "PAR1"}),
        (["0/1.png", "1/2.png"], {"metadata.csv": "file_name,label\n0/1.png,a"}),
        (["0/1.png", "1/2.png"], {"metadata.parquet": "PAR1"}),
    ],
)
def test_other_layouts_are_not_taken_for_classes(tmp_path, images, texts):
    with pytest.raises(fl.DataError, match="Extract it"):
        fl.open(write_zip(tmp_path / "a.zip", [*files(images), *texts.items()]))


@pytest.mark.parametrize("write", [write_zip, write_tar])
def test_a_table_of_labels_inside(tmp_path, write):
    table = ("pets/labels.csv", b"file,label\nb.png,dog\na.png,cat")
    pets = fl.open(write(tmp_path / "a", [*files(["pets/1/a.png", "pets/1/b.png", "pets/2/c.png"]), table]))
    assert [(Path(row["path"]).name, pets.classes[row["label"]]) for row in pets] == [
        ("b.png", "dog"),
        ("a.png", "cat"),
    ]


def test_compressed_tars_and_cut_zips(tmp_path):
    folder = unpacked(tmp_path / "pets", files(PETS))
    with pytest.raises(fl.DataError, match="extract it"):
        fl.open(shutil.make_archive(str(folder), "gztar", folder))
    path = write_zip(tmp_path / "a.zip", files(PETS))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(fl.DataError, match="a.zip.*truncated"):
        fl.image_folder(path)


def test_shards_whose_keys_have_folders_stay_shards(tmp_path):
    pairs = [
        (f"{row % 2}/{row}.{kind}", data)
        for row in range(5)
        for kind, data in [("png", picture(0)), ("cls", b"7")]
    ]
    assert_same(fl.open(write_tar(tmp_path / "a.tar", pairs)).arrays()["label"], np.full(5, 7))


@pytest.mark.parametrize("start", ["", "./", "pets.v2/"])
def test_a_tar_of_classes_opens_as_the_folder_that_it_would_extract_to(tmp_path, start):
    names = [f"{start}{name}.png" for name in ("dog/2", "cat/9", "dog/1", "cat/young/0")]
    path = write_tar(tmp_path / "test-0000.tar", files(names))
    for dataset in fl.open(path), fl.open(path, "test"), fl.from_json(fl.open(path).to_json()):
        assert [dataset.classes[row["label"]] for row in dataset] == ["cat", "cat", "dog", "dog"]
        assert [row["path"][-5] for row in dataset] == [*"9012"]


def test_a_tar_with_an_image_in_no_folder_loses_no_row(tmp_path):
    assert len(fl.open(write_tar(tmp_path / "a.tar", files(["a/1.png", "b/2.png", "3.png"])))) == 3


def test_a_zip_is_listed_once(tmp_path, monkeypatch):
    path, listings, listing = write_zip(tmp_path / "a.zip", files(PETS)), [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: listings.append(file) or listing(file))
    assert (len(fl.open(path)), listings) == (len(PETS), [path])
