"""The commands, `fl.stats` and notebooks, on images with objects."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from support.commanding import Commands, write_images
from support.painted import scene, scenes

import feedline as fl
from feedline import transforms as T
from feedline.tools import drawing, preview
from feedline.tools.data import with_default_recipe

NAMES = ["cat", "<b>dog</b>", "unseen"]
GREY = np.full((120, 150, 3), 128, np.uint8)


def write_coco(boxes, sizes=()):
    """`boxes` has a list of (label, x, y, width, height) for each image, and `sizes` what the file says of some."""
    write_images(Path("coco/images"), {f"{n}.png": GREY + n for n in range(len(boxes))})
    images = [{"id": n, "file_name": f"{n}.png", "height": 120, "width": 150} for n in range(len(boxes))]
    for number, (height, width) in dict(sizes).items():
        images[number] |= {"height": height, "width": width}
    annotations = [
        {
            "image_id": number,
            "category_id": label + 1,
            "bbox": [x, y, w, h],
            "segmentation": [[x, y, x + w, y, x, y + h]],
            "keypoints": [x + 1, y + 1, 2],
        }
        for number, own in enumerate(boxes)
        for label, x, y, w, h in own
    ]
    content = {
        "images": images,
        "annotations": [{"id": number, **each} for number, each in enumerate(annotations)],
        "categories": [{"id": n, "name": name, "keypoints": ["nose"]} for n, name in enumerate(NAMES, 1)],
    }
    Path("coco/instances.json").write_text(json.dumps(content))
    return "coco"


def write_yolo(boxes):
    write_images(Path("yolo/images/train"), {f"{n}.png": GREY + n for n in range(len(boxes))})
    Path("yolo/labels/train").mkdir(parents=True)
    for number, own in enumerate(boxes):
        lines = (
            f"{n} {(x + w / 2) / 150} {(y + h / 2) / 120} {w / 150} {h / 120}\n" for n, x, y, w, h in own
        )
        Path(f"yolo/labels/train/{number}.txt").write_text("".join(lines))
    Path("yolo/data.yaml").write_text(json.dumps({"train": "images/train", "names": NAMES}))
    return "yolo"


@pytest.fixture
def drawn(monkeypatch):
    """The lines of tiles and the legend of each picture."""
    pictures, grid = [], preview.draw_grid
    monkeypatch.setattr(
        preview, "draw_grid", lambda *given: pictures.append((given[1], given[4])) or grid(*given)
    )
    return pictures


@pytest.fixture
def unnamed(monkeypatch):
    """Names would cover the pixels that tests look at."""
    monkeypatch.setattr(drawing.ObjectOverlay, "_draw_tags", lambda *given: None)


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomResizedCrop((201, 256)), T.RandomHorizontalFlip()],
        [
            T.Mosaic(256),
            T.ConvertBoundingBoxFormat("cxcywh", normalize=True),
            T.ToTensor(),
            T.Normalize(0.4, 0.2),
        ],
        [T.ByEpoch({0: T.Mosaic(256), 1: T.Letterbox(256)}), T.InstanceMap(2)],
        [T.Resize((255, 256)), T.CopyPaste(1)],
    ],
)
def test_marks_lie_on_their_objects(steps, drawn, unnamed, monkeypatch):
    monkeypatch.setattr(preview, "_SIDE", preview._SIDE_WITH_OBJECTS)
    dataset, checked = scenes(5, keypoints=False).map(steps), 0
    preview.draw_preview(dataset, "", epochs=2)
    preview.draw_preview(dataset.keep("image"), "", epochs=2)
    assert [len(line) for line in drawn[0][0]] == [3] * 5
    for row, (marked, plain) in enumerate(zip(drawn[0][0], drawn[1][0], strict=True)):
        assert f"{row} object" in marked[0].detail
        for tile, bare in zip(marked, plain, strict=True):
            is_marked = (np.asarray(tile.image) != np.asarray(bare.image)).any(axis=2)
            red, _, blue = np.asarray(bare.image).transpose(2, 0, 1)
            diamonds = Image.fromarray(((red > 15) & (blue < 5)).astype(np.uint8))
            inside = np.asarray(diamonds.filter(ImageFilter.MinFilter(9))) > 0
            assert is_marked[inside].all()
            # Only the thin lines of boxes lie on the black ground.
            ground = Image.fromarray(np.pad(is_marked & (red == 0), 1).astype(np.uint8))
            assert not np.asarray(ground.filter(ImageFilter.MinFilter(7))).any()
            checked += inside.sum()
    assert checked > 10_000


def test_an_original_has_its_own_boxes_and_keypoints(drawn, unnamed):
    preview.draw_preview(
        scenes(5, masks=False).select([4, 3]).concat(scenes(3, masks=False)).cache().map(T.CenterCrop(9)), ""
    )
    (lines, legend), labels = drawn[0], set()
    for row, line in zip([4, 3, 0, 1, 2], lines, strict=True):
        picture, objects = scene(row)
        image, zoom = line[0].image, line[0].image.width // picture.width
        for each in objects:
            (left, top, right, bottom), colour = (
                np.multiply(each["boxes"], zoom),
                drawing.pick_object_color(each["labels"]),
            )
            assert image.getpixel((left, top)) == image.getpixel((right - 1, bottom - 1)) == colour
            dots = [image.getpixel((x * zoom, y * zoom)) for x, y, _ in each["keypoints"]]
            assert dots == [legend[0][0], legend[1][0]]
            labels.add(each["labels"])
    assert [name for _, name in legend[2:]] == [*map(str, sorted(labels))]


def test_a_step_with_partners_is_shown_even_if_it_is_the_only_one(drawn):
    scenes(3, (91, 93)).map(T.Blend())._repr_png_()
    scenes(5, (91, 93)).map(T.InstanceMap()).keep(["image", "instance_map"])._repr_png_()
    assert [tile.caption for tile in drawn[0][0][0][1:]] == [f"epoch {n}" for n in range(5)]


def test_stats_count_the_objects_after_the_steps():
    assert fl.stats(scenes(5))["objects"]["objects"]["by_size"] == {"small": 0, "medium": 10, "large": 0}
    small = scenes(5).map([T.Resize((40, 40)), T.ConvertBoundingBoxFormat("xywh", normalize=True)])
    assert fl.stats(small)["objects"]["objects"]["by_size"] == {"small": 10, "medium": 0, "large": 0}


def test_the_usual_recipe_mirrors_only_keypoints_whose_pairs_are_known():
    for pairs, mirrors in ([(0, 1)], True), (None, False):
        plan = fl.Loader(with_default_recipe(scenes(2, flip_pairs=pairs)), 1, workers=0).explain()
        assert ("Mosaic" in plan, "Flip" in plan) == (True, mirrors)


@pytest.mark.filterwarnings("ignore:In ")
class TestCommands(Commands):
    @pytest.mark.parametrize("write", [write_coco, write_yolo])
    def test_info_counts_what_a_loader_gives(self, write):
        first = [
            (0, 0, 0, 31, 33),
            (0, 0, 0, 33, 33),
            (1, 0, 0, 97, 96),
            (1, 140, 0, 97, 96),
            (1, 5, 5, 0, 9),
        ]
        data = write([first, [], [(0, 9, 9, 5, 5)]])
        (split,) = self.feedline("info", data, "--json").json["splits"].values()
        assert split["objects"]["objects"] == {
            "images": 3,
            "images_without": 1,
            "count": 5,
            "per_image": {"mean": 5 / 3, "median": 1, "max": 4},
            "by_size": {"small": 3, "medium": 1, "large": 1},
            "by_class": dict(zip(NAMES, [3, 2, 0], strict=True)),
        }
        assert self.feedline("stats", data, "--json").json["objects"] == split["objects"]
        next(Path(data).rglob("2.png")).write_bytes(b"no image")
        assert ("1 row(s) of train cannot be read" in self.feedline("info", data).out) == (data == "yolo")

    @pytest.mark.parametrize("write", [write_coco, write_yolo])
    def test_check_finds_bad_boxes(self, write):
        good = (1, 15, 12, 30, 24)
        bad = [(0, 15, 12, 0, 24), (1, 165, 12, 15, 12), (0, 120, 12, 60, 12)]
        data = write([[good, (0, *good[1:]), (0, 120, 12, 31, 12)], bad, [good, good]])
        done = self.feedline("check", data, "--json", "--html", "page.html")
        kinds = "empty_boxes", "outside_boxes", "repeated_boxes"
        assert [
            [(each["row"], each["object"], each["label"], each["box"]) for each in done.json[kind]]
            for kind in kinds
        ] == [
            [(1, 0, "cat", [15, 12, 15, 36])],
            [(1, 1, NAMES[1], [165, 12, 180, 24]), (1, 2, "cat", [120, 12, 180, 24])],
            [(2, 0, NAMES[1], [15, 12, 45, 36])],
        ]
        page = Path("page.html").read_text()
        assert (done.status, page.count("<img"), NAMES[1] in page) == (0, 4, False)
        assert "object 0 (&lt;b&gt;dog&lt;/b&gt;), from (15, 12) to (45, 36), is repeated" in page
        assert ("2.txt, line 2" if data == "yolo" else "by object 1") in page
        assert "Boxes outside their image: 2" in self.feedline("check", data).out

    def test_check_finds_wrong_sizes_and_missing_partners(self):
        boxes = [[(0, 15, 12, 30, 24)]] * 3
        write_coco(boxes, sizes={1: (150, 120)})
        Path("coco/images/2.png").rename("coco/images/lone.png")
        done = self.feedline("check", "coco", "--missing", "skip", "--json")
        (wrong,) = done.json["unreadable"]
        assert (done.status, Path(wrong["path"]).name) == (1, "1.png")
        assert "the image is 120x150, but its annotation says 150x120" in wrong["error"]
        assert sorted(Path(each["path"]).name for each in done.json["unpaired"]) == ["2.png", "lone.png"]
        write_yolo(boxes)
        Path("yolo/images/train/2.png").rename("yolo/images/train/lone.png")
        found = self.feedline("check", "yolo", "--json").json
        assert [Path(each["path"]).name for each in found["unreadable"] + found["unpaired"]] == [
            "2.txt",
            "lone.png",
        ]

    def test_masks_and_keypoints_are_asked_for(self, drawn):
        data = write_coco([[(0, 15, 30, 90, 80)]] * 2)
        for flags in [], ["--masks", "--keypoints"]:
            assert self.feedline("preview", data, "--epochs", 1, *flags).status == 0
        assert [[name for _, name in legend] for _, legend in drawn] == [["0: cat"], ["keypoint", "0: cat"]]
        plain, masked = (lines[0][0].image for lines, _ in drawn)
        assert (
            plain.getpixel((30, 50)) == masked.getpixel((95, 100)) == (128,) * 3 != masked.getpixel((30, 50))
        )
        tag = np.asarray(plain)[17:30, 15:35]
        assert (tag == drawing.pick_object_color(0)).all(axis=2).any()
        assert tag.max(axis=2).min() < 100  # its letters
        assert "labels, masks" in self.feedline("run", data, "--masks", "--epochs", 1, "--workers", 0).out
        assert "are for COCO and YOLO" in self.feedline("info", "coco/images", "--masks").err
        assert "Give that" in self.feedline("run", "--masks").err

    def test_voc_gives_its_boxes_in_place_of_its_masks(self):
        write_images(Path("voc"), {"JPEGImages/a.jpg": GREY, "SegmentationClass/a.png": GREY[..., 0] * 0})
        box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>50</xmax><ymax>50</ymax></bndbox>"
        xml = f"<annotation><object><name>cat</name>{box}</object></annotation>"
        write_images(Path("voc"), {"Annotations/a.xml": xml.encode()})
        assert "objects" not in self.feedline("info", "voc", "--json").json["splits"]["all"]
        found = self.feedline("info", "voc", "--boxes", "--json").json["splits"]["all"]["objects"]["objects"]
        assert (found["by_class"]["cat"], found["by_size"]["medium"]) == (1, 1)
        assert "is for VOC" in self.feedline("info", "voc/JPEGImages", "--boxes").err
