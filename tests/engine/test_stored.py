"""Targets in Parquet, tar shards and MindRecord."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT, assert_same, noise, reference, run_python
from support.commanding import Commands
from support.mindrecords import edit_header, header_of

import feedline as fl
import feedline.transforms as T
from feedline.targets import Aligned, Mask, Matrix

IMAGES, CLASSES = noise(3, 9, 11, 3), noise(3, 9, 11, seed=1) % 5
WIDE = CLASSES * np.uint16(1001)
MOVES = [T.RandomHorizontalFlip(), T.RandomCrop(7, padding=2)]


def png(pixels, *, palette=False):
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(noise(768).tobytes())
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def moved(dataset):
    return fl.Loader(dataset.map(MOVES), 3, seed=0).peek()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The same files in each library's shard."""
    reference("datasets")
    top = tmp_path_factory.mktemp("written")
    with reference("webdataset").TarWriter(str(top / "a.tar")) as writer:
        for row in range(3):
            files = {
                "png": png(IMAGES[row]),
                "seg.png": png(CLASSES[row], palette=True),
                "ids.png": png(WIDE[row]),
            }
            writer.write({"__key__": str(row), **files})
            for extension, content in files.items():
                (top / f"{row}.{extension}").write_bytes(content)
    code = """
        import sys, datasets as d, PIL.Image
        kinds = {"pixel_values": "png", "label": "seg.png", "ids": "ids.png"}
        columns = {name: [PIL.Image.open(f"{sys.argv[1]}/{row}.{kind}").copy() for row in range(3)]
                   for name, kind in kinds.items()}
        d.Dataset.from_dict(columns, d.Features({name: d.Image() for name in kinds})).to_parquet(sys.argv[2])
    """
    run_python(
        code,
        top,
        top / "a.parquet",
        env={"HF_HUB_OFFLINE": "1", "USE_TORCH": "0", "HF_HOME": str(top / ".hf")},
    )
    return top


@pytest.mark.parametrize(
    ("source", "file", "palette", "wide"),
    [
        (fl.open, "a.parquet", "label", "ids"),
        (fl.parquet, "a.parquet", "label", "ids"),
        (fl.open, "a.tar", "seg.png", "ids.png"),
        (fl.webdataset, "a.tar", "seg.png", "ids.png"),
    ],
)
def test_mask_columns_give_the_stored_classes(written, source, file, palette, wide):
    targets = {palette: Mask(9), wide: Mask(9)}
    rows = source(written / file).select([0])
    dataset = rows.concat(source(written / file).select([1, 2])).with_targets(**targets).map(T.Decode())
    expected = fl.from_arrays({"image": IMAGES, palette: CLASSES, wide: WIDE}).with_targets(**targets)
    assert_same(moved(dataset.keep([*expected.columns])), moved(expected))
    assert fl.from_json(dataset.to_json()) == dataset


def test_a_mask_that_is_past_decoding_is_refused(written):
    with pytest.raises(fl.DataError, match=r"'ids.png' has been decoded as a picture.*before cache"):
        fl.open(written / "a.tar").cache().with_targets(**{"ids.png": Mask()})


def test_a_second_column_of_images_is_not_left_behind(written):
    dataset = fl.open(written / "a.tar").with_targets(**{"ids.png": Mask(0)})
    with pytest.raises(fl.DataError, match=r"but 'seg.png' would stay behind.*with_targets.*keep"):
        dataset.map(MOVES)[0]
    assert [*dataset.keep("image").map(T.Decode(), "image", "original").map(MOVES)[0]] == [
        "image",
        "original",
    ]


def every_target():
    large = noise(3, 18, 22, 1).astype(np.float32)
    columns = {"image": IMAGES, "mask": CLASSES, "ids": WIDE, "ink": CLASSES // 4 * 255, "large": large}
    return fl.from_arrays(columns, classes=["a", "b"]).with_targets(
        mask=Mask(255, {0: 1, 1: 0, 2: 255, 3: 255, 4: 0}),
        ids=Mask(7),
        ink=Mask(values="binary"),
        large=Aligned("nearest", fill=-1),
        matrix=Matrix(),
    )


@pytest.mark.parametrize("source", [fl.mindrecord, fl.open])
def test_targets_survive_mindrecord(tmp_path, source):
    dataset = every_target().map(T.Pad(1))
    fl.write_mindrecord(dataset, tmp_path / "a", shards=2)
    assert_same(moved(source(tmp_path / "a")), moved(dataset))


def test_the_stored_sample():
    path = ROOT / "tests/stored/targets-2.mindrecord"
    assert_same(moved(fl.mindrecord(path)), moved(every_target()))
    assert_same(fl.mindrecord(path, columns="ids").arrays(), {"ids": WIDE})


def test_only_files_with_targets_need_version_2(tmp_path):
    (path,) = fl.write_mindrecord(every_target().keep("image"), tmp_path / "a")
    assert header_of(path)["feedline"]["version"] == 1


@pytest.mark.parametrize(
    "change", [{"kind": "Other"}, {"kind": "Matrix"}, {"arguments": {"fill": "x"}}, {"encoded": "uint8"}]
)
def test_a_damaged_declaration(tmp_path, change):
    (path,) = fl.write_mindrecord(every_target(), tmp_path / "a.mindrecord")
    edit_header(path, lambda header: header["feedline"]["targets"][0].update(change))
    with pytest.raises(fl.DataError, match=r"a.mindrecord: its header is damaged at the target 'mask'"):
        fl.mindrecord(path)


class TestConvert(Commands):
    @pytest.fixture
    def voc(self):
        for folder in "JPEGImages", "SegmentationClass":
            Path("voc", folder).mkdir(parents=True)
        for row in range(3):
            Image.fromarray(IMAGES[row]).save(f"voc/JPEGImages/{row}.jpg")
            Path(f"voc/SegmentationClass/{row}.png").write_bytes(png(CLASSES[row], palette=True))
        return fl.open("voc")

    @pytest.mark.parametrize("options", [[], ["--encode", "raw"], ["--encode", "png"]])
    def test_nothing_is_lost(self, voc, options):
        assert self.feedline("convert", "voc", "a", *options).status == 0
        assert self.feedline("convert", "a", "b").status == 0
        for stored in fl.mindrecord("a").map(T.Decode()), fl.open("b"):
            assert_same(moved(stored), moved(voc))
            assert stored.classes == voc.classes

    def test_masks_are_resized_by_nearest_and_are_never_jpeg(self, voc):
        assert self.feedline("convert", "voc", "a", "--resize", "13x6", "--encode", "jpeg").status == 0
        assert fl.mindrecord("a")[0]["image"][:2] == b"\xff\xd8"
        for sample, classes in zip(fl.open("a"), CLASSES, strict=True):
            assert sample["image"].shape == (13, 6, 3)
            np.testing.assert_array_equal(
                sample["mask"], Image.fromarray(classes).resize((6, 13), Image.NEAREST)
            )

    def test_every_kind_is_resized(self):
        fl.write_mindrecord(every_target(), "a")
        assert self.feedline("convert", "a", "b", "--resize", "7").status == 0
        assert_same(moved(fl.open("b")), moved(every_target().map(T.Resize(7))))

    def test_undeclared_masks_are_not_resized(self, written):
        assert "ruins a mask" in self.feedline("convert", written / "a.tar", "a", "--resize", "7").err
