"""`tiles` and `object_crops`, against slices of whole images."""

import io
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import feedline as fl
from feedline import transforms as T
from feedline.io import codecs

SIZES = (211, 333), (97, 260), (40, 50)


def draw(height, width, channels=3, dtype=np.uint8, seed=0):
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, np.iinfo(dtype).max, (height // 8 + 1, width // 8 + 1, channels), dtype)
    return coarse.repeat(8, 0).repeat(8, 1)[:height, :width] ^ rng.integers(
        0, 16, (height, width, channels), dtype
    )


def load_all(dataset, batch_size=7, **options):
    listed = {name: "list" for name, spec in dataset.columns.items() if None in spec.shape}
    batches = fl.Loader(dataset, batch_size, collate=listed, seed=0, **options)
    return [
        dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)
    ]


def cut(image, window):
    x1, y1, x2, y2 = window
    return image[y1:y2, x1:x2]


SAVERS = {
    "a.jpg": lambda path, pixels: Image.fromarray(pixels).save(path, quality=90),
    "progressive.jpg": lambda path, pixels: Image.fromarray(pixels).save(path, progressive=True),
    "a.png": lambda path, pixels: Image.fromarray(pixels).save(path),
    "a.webp": lambda path, pixels: Image.fromarray(pixels).save(path),
    "plain.tif": lambda path, pixels: Image.fromarray(pixels).save(path),
    "lzw.tif": lambda path, pixels: Image.fromarray(pixels).save(
        path, compression="tiff_lzw", strip_size=9000
    ),
    "palette.tif": lambda path, pixels: Image.fromarray(pixels).convert("P").save(path),
    "jpeg.tif": lambda path, pixels: tifffile.imwrite(path, pixels, tile=(32, 48), compression="jpeg"),
    "big.tif": lambda path, pixels: tifffile.imwrite(
        path, pixels, tile=(48, 32), compression="zlib", predictor=True, bigtiff=True
    ),
    "turned.tif": lambda path, pixels: tifffile.imwrite(
        path, pixels, tile=(32, 32), extratags=[(274, 3, 1, 6)]
    ),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"fuse": False}, {"seek_index": False}], ids=str)
def test_tiles_are_slices_that_cover_the_image(tmp_path, name, options):
    paths = [str(tmp_path / f"{number}{name}") for number in range(len(SIZES))]
    for path, size in zip(paths, SIZES, strict=True):
        SAVERS[name](path, draw(*size))
    whole = {
        path: np.asarray(Image.open(io.BytesIO(Path(path).read_bytes())).convert("RGB")) for path in paths
    }
    covered = {path: np.zeros(image.shape[:2], bool) for path, image in whole.items()}
    for row in load_all(fl.image_files(paths).tiles((64, 80), overlap=(5, 16)), **options):
        image = whole[row["path"]]
        assert row["image"].shape[:2] == (min(64, len(image)), min(80, image.shape[1]))
        np.testing.assert_array_equal(row["image"], cut(image, row["window"]))
        cut(covered[row["path"]], row["window"])[:] = True
    assert all(seen.all() for seen in covered.values())


def test_tiles_go_across_and_then_down_and_end_at_the_edge():
    tiles = fl.from_arrays({"image": draw(5, 9)[None]}).tiles(4, overlap=1)
    assert tiles.arrays()["window"].tolist() == [[x, y, x + 4, y + 4] for y in (0, 1) for x in (0, 3, 5)]
    assert tiles.columns["image"].shape == (4, 4, 3)


RAW_LAYOUTS = [
    {"tile": (32, 48), "compression": "zlib", "predictor": True, "planarconfig": "contig"},
    {"tile": (32, 48), "compression": "lzw", "planarconfig": "separate", "byteorder": ">"},
    {"rowsperstrip": 7, "compression": "zstd", "planarconfig": "contig", "bigtiff": True},
    {"rowsperstrip": 7, "planarconfig": "separate"},
    {"planarconfig": "contig", "byteorder": ">"},
    {"tile": (32, 32)},  # a page for each band, which is decoded whole
]


@pytest.mark.parametrize("layout", RAW_LAYOUTS, ids=str)
def test_raw_windows_and_their_masks(tmp_path, layout):
    image, mask = draw(211, 333, 5, np.uint16), draw(211, 333, 1, seed=1)[..., 0] // 32
    stored = image if layout.get("planarconfig") == "contig" else image.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", **layout)
    tifffile.imwrite(tmp_path / "m.tif", mask, tile=(16, 64), compression="zlib")
    dataset = fl.image_files([tmp_path / "a.tif"] * 6, mode="raw").with_columns(
        mask=[str(tmp_path / "m.tif")] * 6
    )
    dataset = dataset.with_targets(mask=fl.targets.Mask(fill=255))
    for row in load_all(dataset.select([0]).tiles(70, overlap=9), shuffle=True):
        np.testing.assert_array_equal(row["image"], cut(image, row["window"]))
        np.testing.assert_array_equal(row["mask"], cut(mask, row["window"]))
    crops = T.RandomCrop(50), T.RandomCrop(9, padding=300), T.RandomCrop((250, 40), pad_if_needed=True)
    for crop in *crops, T.RandomResizedCrop(33), T.CenterCrop((300, 21)):
        fused, unfused = (load_all(dataset.map(crop), fuse=fuse) for fuse in (True, False))
        np.testing.assert_equal(fused, unfused)


@pytest.mark.parametrize("mode", ["RGB", "raw"])
def test_only_the_tiles_under_a_window_are_decoded(tmp_path, mode):
    image = np.random.default_rng(0).integers(0, 256, (700, 900, 3), np.uint8)
    tifffile.imwrite(path := tmp_path / "a.tif", image, tile=(64, 64), compression="zlib")
    with tifffile.TiffFile(path) as file:
        last = file.pages[0].dataoffsets[-1]
    with path.open("r+b") as file:
        file.seek(last)
        file.write(bytes(64))
    dataset = fl.image_files([path], mode=mode)
    tiles = dataset.tiles(100)
    for row in load_all(tiles.select(slice(20))):
        np.testing.assert_array_equal(row["image"], cut(image, row["window"]))
    np.testing.assert_array_equal(
        load_all(dataset.map(T.CenterCrop(100)))[0]["image"], image[300:400, 400:500]
    )
    with pytest.raises(fl.DataError, match=r"a\.tif.*cannot be decoded"):
        load_all(tiles.select([-1]))


def test_a_tiff_over_the_limit_of_pixels_has_tiles(tmp_path):
    side, tile = 2**15, np.full((1024, 1024), 7, np.uint8)
    assert side**2 > codecs.MAX_PIXELS
    encoded = zlib.compress(tile.tobytes())
    tifffile.imwrite(
        tmp_path / "a.tif",
        iter([encoded] * 1024),
        shape=(side, side),
        dtype="u1",
        tile=tile.shape,
        compression="zlib",
    )
    for mode in "raw", "RGB":
        tiles = fl.image_files([tmp_path / "a.tif"], mode=mode).tiles(500)
        assert len(tiles) == 66**2
        assert (load_all(tiles.select([4000]))[0]["image"] == 7).all()


def test_a_file_is_walked_once_for_its_tiles(tmp_path):
    Image.fromarray(draw(700, 900)).save(tmp_path / "a.jpg", quality=95)
    loader = fl.Loader(fl.image_files([tmp_path / "a.jpg"]).tiles(128), 8, workers=0)
    assert sum(len(batch["image"]) for batch in loader) == 48
    assert sorted(loader.stats()["counts"].values()) == [1, 47]


@pytest.fixture
def people(tmp_path):
    """Three images with 2, 0 and 1 objects, which have polygons and two keypoints."""
    boxes = [(0, [10.5, 20, 30, 41.2]), (0, [300, 150, 33, 61]), (2, [5, 6, 20, 10])]
    for number, size in enumerate(SIZES):
        Image.fromarray(draw(*size, seed=number)).save(tmp_path / f"{number}.jpg")
    annotations = [
        {
            "id": number,
            "image_id": image,
            "category_id": number % 2,
            "bbox": [x, y, w, h],
            "segmentation": [[x, y, x + w, y, x, y + h]],
            "keypoints": [x + 1, y + 2, 2, x + 3, y + 4, 2],
        }
        for number, (image, (x, y, w, h)) in enumerate(boxes)
    ]
    document = {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "height": h, "width": w} for n, (h, w) in enumerate(SIZES)
        ],
        "annotations": annotations,
        "categories": [
            {"id": n, "name": name, "keypoints": ["left_eye", "right_eye"]} for n, name in enumerate("ab")
        ],
    }
    (tmp_path / "people.json").write_text(json.dumps(document))
    return fl.coco(tmp_path, tmp_path / "people.json", masks=True, keypoints=True)


def test_object_crops_hold_their_own_object(people):
    crops = people.object_crops(scale=1.5)
    assert crops.classes == ["a", "b"]
    rows = load_all(crops)
    assert [row["label"] for row in rows] == [0, 1, 0]
    assert [row["window"].tolist() for row in rows] == [[3, 9, 48, 72], [291, 134, 333, 211], [0, 3, 30, 19]]
    for row, (image, number) in zip(rows, [(0, 0), (0, 1), (2, 0)], strict=True):
        whole, window, objects = people[image], row["window"], row["objects"]
        assert row["path"] == whole["path"]
        np.testing.assert_array_equal(row["image"], cut(whole["image"], window))
        np.testing.assert_array_equal(objects["masks"], [cut(whole["objects"]["masks"][number], window)])
        np.testing.assert_allclose(
            objects["boxes"] + np.tile(window[:2], 2), whole["objects"]["boxes"][[number]]
        )
        np.testing.assert_allclose(
            objects["keypoints"] + [*window[:2], 0], whole["objects"]["keypoints"][[number]]
        )


def test_the_matrix_leads_from_a_tile_to_its_image(people):
    tiles = people.with_targets(matrix=fl.targets.Matrix()).tiles(64).map(T.Resize(32))
    for row in load_all(tiles):
        corners = fl.targets.to_original([0, 0, row["image"].shape[1], len(row["image"])], row["matrix"])
        np.testing.assert_allclose(corners, row["window"], atol=1e-3)


@pytest.mark.parametrize(
    "make", [lambda ds: ds.tiles(32, 4), lambda ds: ds.object_crops(1.2)], ids=["tiles", "objects"]
)
def test_windows_split_save_resume_and_shard(people, make):
    dataset = make(people).map([T.Resize((16, 16)), T.RandomHorizontalFlip()])
    first, second = (set(part.keep("path").arrays()["path"]) for part in dataset.split([0.6, 0.4]))
    assert sorted([*first, *second]) == sorted({*dataset.keep("path").arrays()["path"]})
    restored = fl.from_json(dataset.to_json())
    assert restored == dataset
    expected = load_all(dataset, 2, shuffle=True)
    np.testing.assert_equal(load_all(restored, 2, shuffle=True, executor="processes", workers=1), expected)
    loader = fl.Loader(dataset, 1, shuffle=True, seed=0)
    next(iter(loader))
    resumed = fl.Loader(restored, 1, shuffle=True, seed=0, rank=1, world_size=2)
    resumed.load_state_dict(loader.state_dict())
    np.testing.assert_array_equal(next(iter(resumed))["image"][0], expected[2]["image"])


def test_tiles_can_be_filtered_cached_and_mixed(people):
    tiles = people.tiles(32)
    kept = tiles.filter(lambda row: len(row["objects"]["boxes"]) > 0)
    expected = [row for row in load_all(tiles) if len(row["objects"]["boxes"])]
    np.testing.assert_equal(load_all(kept.cache()), expected)
    assert len(load_all(kept.map(T.Mosaic(48)))) == len(expected) > 0


def test_tiles_follow_fixed_steps_and_refuse_random_ones(people):
    halved = people.map(T.Resize((50, 70)))
    for row in load_all(halved.select([0]).tiles(32)):
        np.testing.assert_array_equal(row["image"], cut(halved[0]["image"], row["window"]))
    with pytest.raises(ValueError, match=r"RandomHorizontalFlip.*before map"):
        people.map(T.RandomHorizontalFlip()).tiles(32)


def test_bad_arguments_and_files_are_named(people, tmp_path):
    with pytest.raises(ValueError, match="overlap must be less than size"):
        people.tiles(32, 32)
    with pytest.raises(ValueError, match="scale must be"):
        people.object_crops(0)
    with pytest.raises(ValueError, match="needs objects"):
        people.keep("image").object_crops()
    tiles = people.keep("image").tiles(32)
    Image.new("RGB", (40, 40)).save(tmp_path / "0.jpg")
    with pytest.raises(fl.DataError, match=r"0\.jpg.*shrunk"):
        load_all(tiles)
    (tmp_path / "1.jpg").write_bytes(b"no image")
    tiles = people.keep(["image", "path"]).tiles(32)
    with pytest.raises(fl.DataError, match=r"1\.jpg"):
        load_all(tiles)
    with pytest.warns(UserWarning, match=r"Skipped.*1\.jpg"):
        assert len(load_all(tiles, on_error="skip")) == 4 + 4
