import io
import os
import pickle
import warnings

import numpy as np
import pytest
from PIL import Image
from support import assert_same, joined, noise, reference, run_python
from support.shards import picture

import feedline as fl
from feedline import transforms as T
from feedline.sources.open import survey

NAMES = ["cat", "dog", "fox"]


@pytest.fixture(scope="module")
def hf():
    return reference("datasets")


def pets(hf, images=None):
    images = images or [picture(row, size=(9 + row, 21)) for row in range(13)]
    rows = range(len(images))
    features = {"img": hf.Image(), "label": hf.ClassLabel(names=NAMES), "text": hf.Value("string")}
    columns = {"img": images, "label": [row % 3 for row in rows], "text": ["é" * row for row in rows]}
    return hf.Dataset.from_dict(columns, hf.Features(features))


def saved(hf, dataset, folder, **options):
    dataset.save_to_disk(folder, **options)
    return hf.load_from_disk(folder)


def assert_agrees(ours, theirs):
    assert ours.classes == NAMES
    expected = [{"image": np.asarray(row.pop("img")), **row} for row in theirs]
    rows = [row for batch in fl.Loader(ours, 5, workers=0, collate=list) for row in batch]
    assert_same(rows, expected)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_rows_are_the_librarys_after_whatever_it_has_done(hf, tmp_path, is_mapped):
    base = saved(hf, pets(hf), tmp_path, num_shards=3) if is_mapped else pets(hf)
    mixed = base.shuffle(seed=1)
    for theirs in (
        base,
        mixed,
        base.select(range(3, 11)),
        mixed.select([4, 4, 0]),
        mixed.filter(lambda label: label != 1, input_columns="label"),
        base.train_test_split(0.3, seed=0)["test"],
        mixed.cast_column("img", hf.Image(mode="RGB")),
        hf.concatenate_datasets([mixed, pets(hf).select([2, 1])]),
        hf.concatenate_datasets([base.remove_columns("text"), pets(hf).select_columns("text")], axis=1),
    ):
        ours = fl.from_huggingface(theirs)
        assert_agrees(ours, theirs)
        assert_agrees(pickle.loads(pickle.dumps(ours)), theirs)
    assert len(fl.from_huggingface(base.select([]))) == 0


def test_images_are_neither_copied_nor_decoded_apart(hf, tmp_path):
    theirs = pets(hf)
    ours = fl.from_huggingface(theirs)
    memory = theirs.data["img"].chunk(0).field("bytes").buffers()[2]
    assert ours._pipeline.source.read("image", np.array([0])).addresses[0] == memory.address
    assert len(pickle.dumps(ours)) < 1.5 * memory.size
    assert len(pickle.dumps(fl.from_huggingface(saved(hf, theirs, tmp_path / "a")))) < memory.size
    theirs.to_parquet(tmp_path / "a.parquet")
    plans = [
        fl.Loader(each.map(T.RandomResizedCrop(7)), 2, workers=0).explain()
        for each in (ours, fl.open(tmp_path / "a.parquet"))
    ]
    assert plans[0] == plans[1].replace("Parquet", "Hugging Face dataset")


def test_worker_processes(hf, tmp_path):
    memory = fl.from_huggingface(pets(hf).shuffle(seed=0))
    mapped = fl.from_huggingface(saved(hf, pets(hf), tmp_path, num_shards=2).shuffle(seed=0))
    dataset = memory.concat(mapped).concat(fl.open(tmp_path)).map(T.RandomCrop(7))
    loader = fl.Loader(dataset, 4, seed=0, shuffle=True, workers=1, executor="processes")
    assert_same(joined(loader), joined(fl.Loader(dataset, 4, seed=0, shuffle=True, workers=0)))


def test_images_by_path(hf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row in range(7):
        (tmp_path / f"{row}.png").write_bytes(picture(row, size=(9, 11)))
    paths = [f"{row}.png" for row in range(7)]
    for theirs in pets(hf, paths), hf.concatenate_datasets([pets(hf, paths), pets(hf)]).shuffle(seed=0):
        assert_agrees(fl.from_huggingface(theirs), theirs)
    ours = fl.from_huggingface(pets(hf, [*paths[:2], "gone.png", "zip://a.png::b.zip", None]))
    monkeypatch.chdir(tmp_path.parent)
    for row, message in {2: "gone.png.*is gone", 3: "save_to_disk", 4: "is null"}.items():
        with pytest.raises(fl.DataError, match=f"sample {row}.*{message}"):
            ours[row]
    with warnings.catch_warnings(action="ignore"):
        assert joined(fl.Loader(ours, 5, workers=0, on_error="skip"))["label"].tolist() == [0, 1]


def test_a_folder_cache_goes_by_the_rows_and_their_files(hf, tmp_path):
    def first(dataset):
        return fl.from_huggingface(dataset).cache(tmp_path / "cache")[0]["image"]

    file = tmp_path / "a.png"
    by_path = pets(hf, [str(file)])
    for seed in 0, 1:
        file.write_bytes(content := picture(seed, size=(5, 7)))
        assert_same(first(by_path), noise(5, 7, 3, seed=seed))
        assert_same(first(pets(hf, [content])), noise(5, 7, 3, seed=seed))
        assert_same(first(pets(hf).select([seed, 5])), noise(9 + seed, 21, 3, seed=seed))


def test_masks_and_objects(hf):
    classes = noise(9, 21) % 5
    palette, file = Image.fromarray(classes).convert("P"), io.BytesIO()
    palette.putpalette(noise(768).tolist())
    palette.save(file, "PNG")
    objects = {
        "bbox": hf.List(hf.List(hf.Value("float32"), 4)),
        "category": hf.List(hf.ClassLabel(names=NAMES)),
    }
    theirs = hf.Dataset.from_dict(
        {
            "image": [picture(0, size=(9, 21))] * 2,
            "annotation": [file.getvalue()] * 2,
            "objects": [{"bbox": [[1, 2, 3, 4]], "category": [2]}, {"bbox": [], "category": []}],
        },
        hf.Features({"image": hf.Image(), "annotation": hf.Image(), "objects": objects}),
    ).select([1, 0])
    ours = fl.from_huggingface(theirs).filter(lambda row: len(row["objects"]["bbox"]))
    fields = {"boxes": "objects.bbox", "labels": "objects.category"}
    ours = ours.with_targets(annotation=fl.targets.Mask(), objects=fl.targets.Objects("xywh", fields=fields))
    (sample,) = ours.map(T.RandomHorizontalFlip(1))
    assert_same(sample["annotation"], classes[:, ::-1])
    assert sample["objects"]["boxes"].tolist() == [[17, 2, 20, 6]]
    assert ours.classes[sample["objects"]["labels"][0]] == "fox"


def test_another_column_of_labels_brings_its_names(hf):
    features = {
        "fine_label": hf.ClassLabel(names=NAMES),
        "coarse_label": hf.ClassLabel(names=["pet", "wild"]),
    }
    theirs = hf.Dataset.from_dict({"fine_label": [0, 2], "coarse_label": [0, 1]}, hf.Features(features))
    ours = fl.from_huggingface(theirs)
    assert ours.rename(fine_label="label").classes == NAMES
    assert ours.rename(coarse_label="label").classes == ["pet", "wild"]


def test_formats_and_modes_are_never_ignored_silently(hf, tmp_path):
    theirs = pets(hf)
    with pytest.raises(ValueError, match=r"transform.*with_format\(None\)"):
        fl.from_huggingface(theirs.with_transform(lambda batch: batch))
    formatted = theirs.with_format("numpy", columns=["label"])
    formatted.save_to_disk(tmp_path)
    for opening in lambda: fl.from_huggingface(formatted), lambda: fl.open(tmp_path):
        assert [*opening().columns] == ["label"]
    grey = theirs.cast_column("img", hf.Image(mode="L"))
    assert_same(fl.from_huggingface(grey)[1]["image"][..., 0], np.asarray(grey[1]["img"]))
    files = theirs.cast_column("img", hf.Image(decode=False))
    assert fl.from_huggingface(files, columns="img")[1] == {"image": files[1]["img"]["bytes"]}
    with pytest.raises(fl.DataError, match="'RGBA'.*decode=False"):
        fl.from_huggingface(theirs.cast_column("img", hf.Image(mode="RGBA")))


def test_what_is_no_dataset(hf):
    theirs = pets(hf)
    for given, remedy in (
        (hf.DatasetDict(train=theirs), r"dataset\['train'\]"),
        (theirs.to_iterable_dataset(), "streaming=True"),
        ("cifar10", "load_dataset"),
    ):
        with pytest.raises(TypeError, match=remedy):
            fl.from_huggingface(given)
    with pytest.raises(ValueError, match="save_to_disk"):
        fl.from_huggingface(theirs).to_json()


def test_saved_folders(hf, tmp_path):
    base = pets(hf)
    splits = {
        "unlabelled": base.select([0]),
        "validation": base.select([5, 2]),
        "train": base.shuffle(seed=0),
    }
    theirs = saved(hf, hf.DatasetDict(splits), tmp_path, num_shards={"train": 3})
    theirs["train"].map(lambda label: {"label": 0}, input_columns="label")  # leaves a file in the folder
    assert survey(tmp_path) == ("Arrow", ("train", "val"))
    assert_agrees(fl.open(tmp_path), splits["train"])
    assert_agrees(fl.from_json(fl.open(tmp_path, "val").to_json()), splits["validation"])
    assert_agrees(fl.open(tmp_path, "all"), hf.concatenate_datasets([*splits.values()][::-1]))
    assert_agrees(fl.open(tmp_path / "unlabelled"), splits["unlabelled"])
    assert_agrees(fl.open(next(tmp_path.glob("validation/*.arrow"))), splits["validation"])
    for path, split in (tmp_path, "test"), (tmp_path / "validation", "train"):
        with pytest.raises(fl.DataError, match=f"named as the {split} split"):
            fl.open(path, split)
    run_python(
        "import sys, feedline as fl; fl.open(sys.argv[1]).keep('text')[0]; assert 'datasets' not in sys.modules",
        tmp_path,
    )


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.arrow", lambda content: content[:-8], "cut short"),
        ("*.arrow", lambda content: content[:300] + content[-8:], "damaged"),
        ("state.json", lambda content: content[:-9], "damaged"),
        ("state.json", lambda content: content.replace(b"data-0", b"../data-0"), "names in its folder"),
    ],
)
def test_damaged_folders(hf, tmp_path, pattern, damage, message):
    pets(hf).save_to_disk(tmp_path)
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(fl.DataError, match=f"{file.name}.*{message}"):
        fl.open(tmp_path)


def test_an_overwritten_file_is_noticed(hf, tmp_path):
    opened = [fl.from_huggingface(saved(hf, pets(hf), tmp_path)), fl.open(tmp_path)]
    pickled = pickle.dumps(opened[0])
    os.utime(next(tmp_path.glob("*.arrow")), (1, 1))
    for read in lambda: opened[0][0], lambda: opened[1][0], lambda: pickle.loads(pickled):
        with pytest.raises(fl.DataError, match="has changed"):
            read()
