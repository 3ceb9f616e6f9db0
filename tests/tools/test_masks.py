"""The commands, `fl.stats` and notebooks, on images with masks and aligned images."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commanding import Commands, write_images

import feedline as fl
from feedline import transforms as T
from feedline.tools import info, preview

CLASSES = ["road", "car", "sign"]


def mask(number, width=17):
    """Class 1 in the left `number` + 2 columns."""
    return np.tile((np.arange(width) < number + 2).astype(np.uint8), (13, 1))


def write_scenes(top="scenes", scale=1):
    """Each image is black where its mask has class 1, and grey elsewhere."""
    images = {f"images/{n}.png": np.dstack([(1 - mask(n)) * 128] * 3) for n in range(4)}
    write_images(Path(top), images | {f"masks/{n}.png": mask(n) * scale for n in range(4)})


def saved(dataset):
    Path("data.json").write_text(dataset.to_json())
    return "data.json"


@pytest.fixture
def drawn(monkeypatch):
    """The lines of tiles and the legend of each picture."""
    pictures, grid = [], preview.draw_grid

    def noting(title, lines, side, across, legend):
        pictures.append((lines, legend))
        return grid(title, lines, side, across, legend)

    monkeypatch.setattr(preview, "draw_grid", noting)
    return pictures


class TestMasks(Commands):
    def test_shares_count_every_pixel(self):
        write_scenes()
        dataset = fl.mask_folder("scenes/images", "scenes/masks", classes=CLASSES, fill=255)
        expected = {"mask": {"road": 54 / 68, "car": 14 / 68, "sign": 0}}
        assert fl.stats(dataset)["pixel_shares"] == expected
        assert (
            self.feedline("info", saved(dataset), "--json").json["splits"]["all"]["pixel_shares"] == expected
        )
        assert "20.59%" in self.feedline("stats", "scenes").out
        padded = dataset.map(T.PadTo((26, 17))).map(T.TypeCast("int64"), "mask")
        assert fl.stats(padded)["pixel_shares"]["mask"]["255"] == 0.5
        assert "pixel_shares" not in fl.stats(dataset.keep("image"))

    def test_info_says_when_it_samples(self, monkeypatch):
        write_scenes()
        assert "sample" not in self.feedline("info", "scenes").out
        monkeypatch.setattr(info, "_MAX_MASKS", 2)
        shown = self.feedline("info", "scenes").out
        assert "2 of the 4 masks" in shown
        assert f"{7 / 34:.2%}" in shown

    @pytest.mark.parametrize(("values", "classes"), [("binary", ["0", "1"]), ("0=3, 255=7", ["3", "7"])])
    def test_values_reach_the_masks(self, values, classes):
        write_scenes(scale=255)
        done = self.feedline("stats", "scenes", "--values", values, "--json")
        assert (list(done.json["pixel_shares"]["mask"]), done.err) == (classes, "")

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (["info", "scenes", "--values", "7:0"], "as in 7=0"),
            (["check", "scenes/images", "--fill", 255], "is image folder"),
            (["run", "--fill", 255], "masks of DATA"),
            (["stats", "data.json", "--split", "val"], "leave --split out"),
        ],
    )
    def test_refusals(self, arguments, message):
        write_scenes()
        saved(fl.open("scenes"))
        done = self.feedline(*arguments)
        assert done.status == 1
        assert message in done.err

    def test_run(self):
        write_scenes()
        Path("steps.json").write_text(T.Compose([T.RandomCrop(20, pad_if_needed=True)]).to_json())
        run = "run", "--epochs", 1, "--workers", 0
        assert "gives mask (uint8 224x224)" in self.feedline(*run, "scenes").out
        assert "no fill" in self.feedline(*run, "scenes", "--pipeline", "steps.json").err
        assert (
            "mask (uint8 20x20)" in self.feedline(*run, "scenes", "--pipeline", "steps.json", "--fill", 9).out
        )
        assert "mask (uint8 8x8)" in self.feedline(*run, saved(fl.open("scenes").map(T.RandomCrop(8)))).out

    def test_check_names_both_files(self):
        write_scenes()
        faults = {"masks/1.png": mask(1, width=16), "masks/2.png": mask(2) * 3, "masks/3.png": mask(3) * 255}
        write_images(Path("scenes"), faults | {"images/lone.png": 0, "masks/stray.png": mask(0)})
        data = saved(
            fl.mask_folder("scenes/images", "scenes/masks", classes=CLASSES, fill=255, missing="skip")
        )
        found = self.feedline("check", data, "--json").json

        def files(kind, found):
            paths = ([each["path"], *each.get("targets", [])] for each in found[kind])
            return [["/".join(Path(path).parts[-2:]) for path in each] for each in paths]

        assert files("unpaired", found) == [["masks/stray.png"]]
        assert files("unreadable", found) == [["images/1.png", "masks/1.png"]]
        assert "13x17, but its mask is 13x16" in found["unreadable"][0]["error"]
        assert files("unknown_values", found) == [["images/2.png", "masks/2.png"]]
        lacking = self.feedline(
            "check", "scenes", "--values", "0=0,1=1,3=2", "--missing", "skip", "--json"
        ).json
        assert files("unreadable", lacking)[1] == ["images/3.png", "masks/3.png"]
        assert files("unpaired", lacking) == [["images/lone.png"], ["masks/stray.png"]]
        assert "255 in row 0" in lacking["unreadable"][1]["error"]
        done = self.feedline("check", data, "--html", "page.html")
        assert done.status == 1
        for text in done.out, Path("page.html").read_text():
            assert all(word in text for word in ("masks/2.png", "holds 3, but", "stray.png"))

    def test_splits_that_share_a_folder_of_masks_lack_no_partner(self):
        images = {f"images/{split}/{split}.png": n for n, split in enumerate(["train", "val"])}
        write_images(Path("scenes"), images | {"masks/train.png": mask(0), "masks/val.png": mask(1)})
        found = self.feedline("check", "scenes", "--json").json
        assert (found["rows"], found["unpaired"]) == ({"train": 1, "val": 1}, [])

    def test_the_overlay_lies_on_what_the_mask_marks(self, drawn):
        write_scenes()
        dataset = fl.mask_folder("scenes/images", "scenes/masks", classes=CLASSES).cache()
        dataset = dataset.map([T.RandomCrop(12), T.RandomRotate90(), T.ToTensor(), T.Normalize(0.5, 0.2)])
        assert self.feedline("preview", saved(dataset)).status == 0
        assert Image.open(io.BytesIO(dataset._repr_png_())).format == "PNG"
        for lines, legend in drawn:
            assert [name for _, name in legend] == ["0: road (clear)", "1: car"]
            assert [len(line) for line in lines] == [6] * 4
            for number, line in enumerate(lines):
                tiles = [np.asarray(tile.image) for tile in line]
                # Black under red has no green, and grey is left as it is.
                assert all(
                    ((tile == 128).all(axis=2) | (tile[..., 0] > 0) & (tile[..., 1] == 0)).all()
                    for tile in tiles
                )
                assert (tiles[0][..., 1] == 0).mean() == pytest.approx((number + 2) / 17)
        assert len(drawn) == 2

    def test_an_aligned_image_is_beside_its_image(self, drawn):
        write_scenes()
        for path in Path("scenes/images").iterdir():
            write_images(
                Path("large"), {path.name: 255 - np.asarray(Image.open(path)).repeat(2, 0).repeat(2, 1)}
            )
        fl.image_pairs("scenes/images", "large").map(T.RandomCrop(10))._repr_png_()
        ((lines, legend),) = drawn
        assert [tile.detail for tile in lines[0]][1:] == ["original 26x34", *["10x10", "20x20"] * 2]
        for line in lines:
            assert np.array_equal(255 - np.asarray(line[2].image), line[3].image)
        assert not legend
