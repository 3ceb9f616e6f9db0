"""Captions beside images and in COCO's files, and tokenizing them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import reference

import feedline as fl
from feedline import transforms as T

CAPTIONS = ["a photo of 2 dogs", "1girl, solo, café", "a red bus, parked in the rain"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for number, caption in enumerate(CAPTIONS):
        Image.new("RGB", (9 + number, 7)).save(folder / f"img.{number}.jpg")
        (folder / f"img.{number}.txt").write_text(caption + "\n", "utf-8")
    return folder


def read(dataset, name="caption"):
    return [*dataset.keep(name).arrays()[name]]


def test_open_finds_the_text_beside_each_image(folder):
    (folder / "img.0.txt").rename(folder / "img.0.TXT")
    (folder / "img.1.txt").unlink()
    (folder / "img.1.jpg.txt").write_bytes((CAPTIONS[1] + "\r\n").encode("utf-16"))
    dataset = fl.open(folder)
    assert read(dataset) == CAPTIONS
    assert read(fl.from_json(dataset.to_json())) == CAPTIONS
    assert read(fl.open(shutil.make_archive(folder.parent / "packed", "zip", folder))) == CAPTIONS


def test_class_folders_keep_their_labels(folder, tmp_path):
    for name in "cat", "dog":
        shutil.copytree(folder, tmp_path / "pets" / "train" / name)
    dataset = fl.open(tmp_path / "pets")
    assert (read(dataset), read(dataset, "label")) == (CAPTIONS * 2, [0, 0, 0, 1, 1, 1])


def test_absent_and_unreadable_captions_are_named(folder):
    (folder / "img.0.txt").unlink()
    (folder / "img.1.txt").write_bytes(CAPTIONS[1].encode("cp1252"))
    with pytest.raises(fl.DataError, match=r"img\.0\.jpg.*no \.txt file"):
        fl.open(folder)
    with pytest.raises(fl.DataError, match=r"img\.1\.txt.*encoding"):
        read(fl.open(folder, missing="skip"))
    assert read(fl.open(folder, missing="skip", encoding="cp1252")) == CAPTIONS[1:]


@pytest.mark.parametrize(
    "text", ["Car 0.0 0 -1.5 599.4 156.4 629.7 189.2", "1,2,3,4,5,6,7,8,STOP", "3", "1|10|20|30|40"]
)
def test_coordinates_are_no_captions(folder, text):
    for file in folder.glob("*.txt"):
        file.write_text(text)
    with pytest.raises(fl.DataError):
        fl.open(folder)


def test_coco_has_a_row_for_each_caption(folder, tmp_path):
    for file in folder.glob("*.txt"):
        file.unlink()
    document = {
        "images": [{"id": 10 + number, "file_name": f"img.{number}.jpg"} for number in range(3)],
        "annotations": [
            {"id": number, "image_id": image, "caption": f"view {number} \n"}
            for number, image in enumerate([12, 10, 12, 11, 10])
        ],
    }
    (tmp_path / "annotations").mkdir()
    (file := tmp_path / "annotations" / "captions_train2017.json").write_text(json.dumps(document))
    for dataset in fl.open(tmp_path), fl.open(file), fl.from_json(fl.coco(folder, file).to_json()):
        assert read(dataset) == [f"view {number}" for number in (1, 4, 3, 0, 2)]
        assert read(dataset, "image_id") == [10, 10, 11, 12, 12]
        assert [row["image"].shape[1] for row in dataset] == [9, 9, 10, 11, 11]
    first, second = (set(read(part, "path")) for part in dataset.split([0.6, 0.4]))
    assert not first & second
    with pytest.raises(fl.DataError, match="has no objects"):
        fl.coco(folder, file, masks=True)


@T.register("count_letters")
def count_letters(caption):
    lengths = [*map(len, caption.split())]
    return {"input_ids": lengths, "attention_mask": [1] * len(lengths)}


def test_a_dict_names_columns_which_are_padded(folder):
    dataset = fl.open(folder).map(T.Resize((4, 4))).map(count_letters, "caption")
    assert [*dataset.columns] == ["image", "path", "caption", "input_ids", "attention_mask"]
    assert fl.from_json(dataset.to_json()) == dataset
    batch = fl.Loader(dataset, 3, collate="pad", executor="processes", workers=1).peek()
    assert [*batch] == [*dataset.columns]
    assert batch["input_ids"].tolist() == [
        [1, 5, 2, 1, 4, 0, 0],
        [6, 5, 4, 0, 0, 0, 0],
        [1, 3, 4, 6, 2, 3, 4],
    ]
    chosen = fl.open(folder).keep("caption").map(count_letters, "caption", "input_ids")
    assert [*chosen.columns] == ["caption", "input_ids"]
    padded = fl.Loader(chosen, 2, collate={"input_ids": fl.collate.Pad(multiple=8, fill=-100)}).peek()
    assert padded["input_ids"][1].tolist() == [6, 5, 4, *[-100] * 5]
    with pytest.raises(fl.DataError, match=r"img\.2\.jpg.*has 7 values"):
        fl.Loader(chosen, 3, collate={"input_ids": fl.collate.Pad(6)}).peek()


def test_a_blank_caption_has_no_tokens():
    dataset = fl.from_arrays({"caption": ["", "a bc", ""]}).map(count_letters)
    ids = fl.Loader(dataset, 3, collate="pad").peek()["input_ids"]
    np.testing.assert_array_equal(ids, [[0, 0], [1, 2], [0, 0]], strict=True)


def test_dicts_that_make_no_columns_are_refused(folder):
    dataset = fl.open(folder)
    with pytest.raises(fl.DataError, match="only the last step"):
        dataset.map([count_letters, len], "caption")
    with pytest.raises(fl.DataError, match="must give 'ids', but gave a dict of 'input_ids'"):
        dataset.map(count_letters, "caption", "ids")
    with pytest.raises(fl.DataError, match=r"sample 1.*must give 'a'"):
        dataset.map(lambda caption: {caption[0]: 1}, "caption")[1]


def test_a_hugging_face_tokenizer_is_one_map(folder):
    tokenizers, transformers = reference("tokenizers"), reference("transformers")
    words = {word: number for number, word in enumerate(["[PAD]", "?", "a", "of", "red"])}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")
    batch = fl.Loader(fl.open(folder).map(tokenizer, "caption"), 3, collate="pad", output="torch").peek()
    for name, expected in tokenizer(CAPTIONS, padding=True, return_tensors="np").items():
        np.testing.assert_array_equal(batch[name], expected)
