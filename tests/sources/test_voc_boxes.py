"""Pascal VOC for detection."""

from pathlib import Path

import numpy as np
import pytest
from support import paint, reference, shared

import feedline as fl
from feedline.sources.open import survey


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def marked(name="dog", box=(2, 2, 5, 4), more=""):
    corners = "<ymax>{3}</ymax><xmin>{0}</xmin><xmax>{2}</xmax><ymin>{1}</ymin>".format(*box)
    return f"<object>{more}<bndbox>{corners}</bndbox><name>{name}</name></object>"


def xml(*parts):
    return f"<annotation>{''.join(parts)}</annotation>"


def one_image(content):
    paint("v/JPEGImages/{}.jpg", numbers=[1])
    write("v/Annotations/1.xml", content)


def first(**options):
    return {name: values.tolist() for name, values in fl.voc("v", **options)[0]["objects"].items()}


def linked(root, **folders):
    Path(root).mkdir(parents=True)
    for name, target in folders.items():
        Path(root, name).symlink_to(target)


def test_real_boxes_are_torchvisions_less_one():
    real = shared("data/dense/voc/VOC2012")
    linked("VOCdevkit/VOC2012", JPEGImages=real / "JPEGImages", Annotations=real / "Annotations")
    ids = sorted((path.stem for path in (real / "Annotations").iterdir()), reverse=True)
    write("VOCdevkit/VOC2012/ImageSets/Main/val.txt", "\n".join(ids))
    theirs, ours = reference("torchvision").datasets.VOCDetection(".", image_set="val"), fl.open(".", "val")
    assert (len(ours.classes), ours.classes[14]) == (20, "person")
    for sample, (_, target) in zip(ours.keep("objects"), theirs, strict=True):
        objects, expected = sample["objects"], target["annotation"]["object"]
        corners = [
            [float(each["bndbox"][key]) for key in ("xmin", "ymin", "xmax", "ymax")] for each in expected
        ]
        np.testing.assert_allclose(objects["boxes"] + [1, 1, 0, 0], corners, atol=1e-4)
        assert [ours.classes[label] for label in objects["labels"]] == [each["name"] for each in expected]
        assert objects["difficult"].tolist() == [int(each["difficult"]) for each in expected]
    assert fl.from_json(ours.to_json()) == ours


def test_real_exports_of_cvat_agree():
    top = shared("data/dense/voc")
    images, exports = top / "VOC2012/JPEGImages", top / "same-boxes-other-formats"
    linked("v", JPEGImages=images, **{each.name: each for each in (exports / "imagenet_format").iterdir()})
    linked("y", **{name: exports / "yolo_format" / name for name in ("obj.names", "train.txt")})
    linked(
        "y/obj_train_data",
        **{each.name: each for each in [*images.iterdir(), *exports.glob("yolo_format/*/*")]},
    )
    voc, darknet = fl.voc("v", "default"), fl.open("y")
    by_name = {Path(each["path"]).name: each["objects"] for each in darknet.keep(["objects", "path"])}
    assert (len(voc), len(darknet), voc.classes[0]) == (100, 100, "person")
    for sample in voc.keep(["objects", "path"]):
        ours, theirs = sample["objects"], by_name[Path(sample["path"]).name]
        np.testing.assert_allclose(ours["boxes"] + [1, 1, 0, 0], theirs["boxes"], atol=0.01)
        assert [voc.classes[each] for each in ours["labels"]] == [
            darknet.classes[each] for each in theirs["labels"]
        ]


def test_parts_floats_and_a_corner_at_zero():
    part = marked("head", (3, 3, 4, 4)).replace("object", "part")
    one_image(xml(marked(" person ", (0, 1.5, 7, 5), part + "<difficult>1</difficult>"), marked()))
    assert first() == {"boxes": [[0, 0.5, 7, 5], [1, 1, 5, 4]], "difficult": [1, 0], "labels": [14, 11]}
    assert first(background=True)["labels"] == [15, 12]
    for classes in ["person", "dog"], ["__background__", "person", "dog"]:
        assert first(classes=classes, background=True)["labels"] == [1, 2]
    with pytest.raises(fl.DataError, match=r"1.xml, object 2 \(of 1.jpg\) is a 'dog'.*'dogs'"):
        first(classes=["person", "dogs"])


@pytest.mark.parametrize(
    ("start", "name", "encoding"),
    [
        ("", "café", "cp1252"),
        ("", "猫", "utf-8-sig"),
        ('<?xml version="1.0" encoding="utf-8"?>', "猫", "utf-16"),
        ('\n<?xml version="1.0" encoding="GB2312"?>', "猫", "gb2312"),
    ],
)
def test_encodings(start, name, encoding):
    one_image((start + xml(marked(name))).encode(encoding))
    assert fl.open("v", encoding="cp1252" if encoding == "cp1252" else None).classes == [name]


def test_sizes_and_names_that_are_wrong():
    one_image(xml("<filename>other.png</filename><size><width>0</width><height/></size>", marked()))
    assert first()["boxes"] == [[1, 1, 5, 4]]
    one_image(xml("<size><width>70</width><height>50.0</height></size>", marked()))
    with pytest.raises(fl.DataError, match="1.jpg.*1.xml.*5x7, but its annotation says 50x70"):
        first()


def test_files_with_no_partner_stop_opening_unless_they_are_skipped():
    one_image(
        xml(
            marked(),
            "<object><name>dog</name><polygon><x1>2</x1><y1>4</y1><x2>6</x2><y2>3</y2></polygon></object>",
        )
    )
    paint("v/JPEGImages/{}.jpg", numbers=[2, 3])
    write("v/Annotations/renamed.xml", xml("<filename>C:\\photos\\2.jpg</filename>"))
    write("v/Annotations/4.xml", xml("<filename>1.jpg</filename>"))
    with pytest.raises(fl.DataError, match="4.xml: it has no image") as caught:
        fl.open("v")
    assert [Path(path).name for path in caught.value.problems] == ["4.xml", "3.jpg"]
    assert [(each["path"], each["objects"]["boxes"].tolist()) for each in fl.open("v", missing="skip")] == [
        ("v/JPEGImages/1.jpg", [[1, 1, 5, 4], [1, 2, 6, 4]]),
        ("v/JPEGImages/2.jpg", []),
    ]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (xml(marked(), marked(box=(1, "2,5", 3, 4))), "<ymin> of object 2"),
        (xml(marked(box=(5, 1, 2, 4))), "object 1.*negative"),
        (xml(marked(box=(0.1, 0.1, 0.5, 0.5))), "in pixels"),
        (xml(marked("")), "object 1 has no <name>"),
        (xml("<object><name>a</name><robndbox/></object>"), "oriented box"),
        (xml(marked())[:-5], "not XML"),
        ("", "not XML"),
        ('<!DOCTYPE a [<!ENTITY e "dog">]>' + xml(marked("&e;")), "declares an entity"),
        ("<annotations><image/></annotations>", "CVAT's own format"),
    ],
)
def test_a_file_that_cannot_be_right(content, problem):
    one_image(content)
    with pytest.raises(fl.DataError, match=f"1.xml.*{problem}"):
        fl.open("v")


@pytest.mark.parametrize(("images", "notes"), [("", ""), ("images/", "annotations/")])
def test_folders_of_splits_share_their_classes(images, notes):
    for split, name in ("train", "helmet"), ("valid", "dog"):
        paint(f"v/{split}/{images}{{}}.png", numbers=[1])
        write(f"v/{split}/{notes}1.xml", xml(marked(name)))
    assert survey("v") == ("VOC", ("train", "val"))
    assert [each["objects"]["labels"].tolist() for each in fl.open("v", "all")] == [[1], [0]]
    assert (fl.voc("v", "valid").classes, fl.open("v/train", "train").classes) == (
        ["dog", "helmet"],
        ["helmet"],
    )
    with pytest.raises(FileNotFoundError, match="It has 'train', 'val'"):
        fl.voc("v", "test")


def test_xml_of_another_kind_beside_each_image_is_not_passed_over():
    paint("p/{}.png", numbers=[1, 2])
    for number in 1, 2:
        write(f"p/{number}.xml", "<PcGts/>")
    with pytest.raises(fl.DataError, match=r"(?s)fl.image_folder\('p'\).*one to an image.*1.xml"):
        fl.open("p")


def test_cvats_rotated_boxes_are_enclosed():
    turned = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>".format
    one_image(xml(marked(more=turned(0.0)), marked(more=turned(90))))
    np.testing.assert_allclose(first()["boxes"], [[1, 1, 5, 4], [1.5, 0.5, 4.5, 4.5]], atol=1e-5)


def test_cvats_subsets_are_the_splits():
    paint("v/JPEGImages/{}.jpg", numbers=[1, 2])
    for number, subset in enumerate(["Train", "Validation"], 1):
        write(f"v/Annotations/{number}.xml", xml(marked()))
        write(f"v/ImageSets/Main/{subset}.txt", str(number))
    assert [[row["path"][-5] for row in fl.open("v", split)] for split in ("train", "val")] == [["1"], ["2"]]


def test_two_spellings_of_a_class_are_refused():
    one_image(xml(marked("dog"), marked("Dog")))
    with pytest.raises(fl.DataError, match="'Dog' and some 'dog'.*classes="):
        fl.voc("v")
