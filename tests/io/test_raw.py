"""Images as they are stored, through `Decode(mode="raw")` and the sources."""

import io
import struct
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support import assert_same, joined, reference, shared
from support.deep_files import npy, png16, samples, saved, tiff
from support.jpegs import by_pillow, encoded, scene

import feedline as fl
from feedline import transforms as T
from feedline.batch.lazy import ByteRanges
from feedline.ops.decoding import infer_raw_decode

BANDS = samples("uint16", 37, 53, 5)
PLANES = BANDS.transpose(2, 0, 1)


def raw(content):
    return infer_raw_decode(ByteRanges.from_bytes([content]))(content)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png(channels):
    assert_same(raw(png16(BANDS[..., :channels].copy())), BANDS[..., :channels])


def test_png_suite_is_libpngs():
    paths = sorted(shared("data/awkward-images/pngsuite").glob("*.png"))
    assert len(paths) > 100
    for path in paths:
        content = path.read_bytes()
        ours, image = (
            T.Decode("raw", False, dtype=infer_raw_decode(ByteRanges.from_bytes([content])).dtype)(content),
            Image.open(io.BytesIO(content)),
        )
        # libpng looks a palette up, stretches a few bits to 8, and makes a transparent colour a channel.
        if image.mode == "P":
            ours = np.reshape(image.getpalette(), (-1, 3))[ours[..., 0]]
        elif (bits := content[24]) < 8:
            ours = ours * (255 // (2**bits - 1))
        expected = np.atleast_3d(reference("imagecodecs").png_decode(content))
        assert ours.shape[2] == expected.shape[2] - (image.has_transparency_data and "A" not in image.mode), (
            path
        )
        assert np.array_equal(ours, expected[..., : ours.shape[2]]), path


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "float16", "float32", "float64"])
def test_tiff_and_npy_of_each_dtype(dtype):
    pixels = samples(dtype, 37, 53, 5)
    for content in (tiff(pixels, planarconfig="contig"), npy(pixels)):
        assert_same(raw(content), pixels)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (BANDS, {"planarconfig": "contig", "compression": "lzw", "predictor": True, "rowsperstrip": 5}),
        (BANDS, {"planarconfig": "contig", "byteorder": ">", "bigtiff": True}),
        (PLANES, {"planarconfig": "separate", "compression": "zlib", "tile": (16, 32)}),
        (PLANES, {"metadata": None}),  # a page for each band
        (PLANES, {"imagej": True}),
        (PLANES, {"ome": True}),
        (BANDS, {}),  # a page for each row, as tifffile does when it is told nothing
    ],
    ids=lambda each: str(each) if isinstance(each, dict) else "",
)
def test_tiff_layouts(stored, options):
    assert_same(raw(tiff(stored, **options)), BANDS)


def test_real_files():
    folder = shared("data/dense/deep-pixels")
    paths = sorted([*folder.glob("tiff/*"), *folder.glob("*/*.depth.png"), *folder.glob("nyu/*/*.png")])
    assert len(paths) == 12
    for path in paths:
        expected = np.atleast_3d(reference("imagecodecs").imread(path))
        expected = np.dstack([expected.real, expected.imag]) if expected.dtype.kind == "c" else expected
        assert_same(fl.image_files([path], mode="raw")[0]["image"], expected)


def test_npy_layouts():
    for stored in (PLANES, np.asfortranarray(BANDS), BANDS.astype(">u2")):
        assert_same(raw(npy(stored)), BANDS)
    assert_same(raw(npy(BANDS[..., 0] > 9999)), BANDS[..., :1] > 9999)
    cube = samples("float32", 8, 8, 20)
    with pytest.raises(fl.DataError, match="first or last.*channels="):
        raw(npy(cube))
    for stored in (cube, cube.transpose(2, 0, 1)):
        assert_same(T.Decode("raw", dtype="float32", channels=20)(npy(stored)), cube)


def test_plain_formats():
    rgba = samples("uint8", 9, 13, 4)
    for kind in ("PNG", "WEBP", "TIFF"):
        assert_same(raw(saved(Image.fromarray(rgba), kind, lossless=True, exact=True)), rgba)
    assert_same(raw(saved(Image.fromarray(BANDS[..., 0].copy()), "PPM")), BANDS[..., :1])
    photo, grey = encoded(scene(41, 67), orientation=6), encoded(scene(41, 67), "grey")
    assert_same([raw(photo), raw(grey)], [by_pillow(photo), by_pillow(grey)[..., :1]])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(kind, orientation):
    pixels, exif = scene(11, 18), Image.Exif()
    exif[274] = orientation
    content = saved(Image.fromarray(pixels), kind, exif=exif)
    assert_same(raw(content), by_pillow(content))
    assert_same(T.Decode("raw", apply_exif=False, dtype="uint8")(content), pixels)


def test_a_float_may_hold_the_values_but_nothing_else_is_converted():
    assert_same(T.Decode("raw", dtype="float32")(npy(BANDS)), BANDS.astype(np.float32))
    for dtype, stored in [
        ("uint16", "uint8"),
        ("uint8", "uint16"),
        ("float32", "int32"),
        ("float64", "int64"),
    ]:
        with pytest.raises(fl.DataError, match=f"{stored} 37x53x5, but {dtype} is expected"):
            T.Decode("raw", dtype=dtype)(npy(BANDS.astype(stored)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: npy(np.array([[None]])), "Pickles are never read"),
        (lambda: npy(np.zeros(5)), "two or three axes"),
        (lambda: npy(np.zeros((0, 4))), "two or three axes"),
        (lambda: tiff(np.zeros((2, 5, 9, 9), np.uint8)), "two or three axes"),
        (lambda: npy(BANDS)[:-1], "truncated"),
        (lambda: tiff(BANDS, planarconfig="contig", compression="zlib")[:-9], "truncated"),
        (lambda: png16(BANDS[..., :3].copy())[:-999], "truncated"),
        (lambda: b"P6 1 1 65535 " + bytes(6), "may rescale"),
        (lambda: b"<html>", "not an image"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_kept_is_refused(make, message):
    with pytest.raises(fl.DataError, match=message):
        raw(make())


def test_a_huge_claim_is_refused_before_it_is_allocated():
    array = npy(BANDS).replace(b"(37, 53, 5), }      ", b"(9999, 9999, 999), }")
    image = tiff(BANDS[..., 0], metadata=None, compression="zlib")
    image = image.replace(struct.pack("<HHII", 256, 4, 1, 53), struct.pack("<HHII", 256, 4, 1, 2**30))
    tracemalloc.start()
    for content in (array, image):
        with pytest.raises(fl.DataError, match="over the limit"):
            raw(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_tiff_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(ModuleNotFoundError, match=r"feedline\[tiff\]"):
        raw(b"II*\0")


@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": "raw"},
        {"mode": "raw", "dtype": "str"},
        {"mode": "raw", "dtype": "uint8", "background": 0},
        {"mode": "raw", "dtype": "uint8", "reduce": True},
        {"dtype": "uint16"},
        {"background": 256},
    ],
    ids=str,
)
def test_arguments_that_do_not_go_together(arguments):
    with pytest.raises(ValueError, match="Decode: "):
        T.Decode(**arguments)


@pytest.fixture
def tiles(tmp_path):
    for number, name in enumerate(["field/0.npy", "field/1.tif", "town/2.npy"]):
        (path := tmp_path / "tiles" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((npy if name.endswith("npy") else tiff)(BANDS + np.uint16(number)))
    return tmp_path / "tiles"


def test_a_folder_learns_from_its_first_file(tiles, tmp_path):
    dataset = fl.image_folder(tiles, mode="raw")
    assert dataset.columns["image"] == fl.Spec(np.uint16, (None, None, 5), "HWC")
    expected = np.stack([BANDS + np.uint16(number) for number in range(3)])[:, 8:29, 16:37]
    cropped = dataset.map(T.CenterCrop(21))
    for each in (cropped, fl.from_json(cropped.to_json()), cropped.cache(tmp_path / "cache")):
        batch = joined(fl.Loader(each, 2))
        assert_same([batch["image"], batch["label"].tolist()], [expected, [0, 0, 1]])
    assert dataset.map(T.Decode("raw", dtype="float32"))[0]["image"].dtype == np.float32
    assert dataset._repr_png_().startswith(b"\x89PNG")


def test_a_mask_follows_raw_images(tiles):
    masks = np.stack([BANDS[..., 0] + np.uint16(number) for number in range(3)])
    dataset = (
        fl.image_folder(tiles, mode="raw").with_columns(mask=masks).with_targets(mask=fl.targets.Mask(0))
    )
    batch = fl.Loader(dataset.map([T.RandomCrop(30), T.RandomRotation(40)]), 3, seed=0).peek()
    assert_same(batch["mask"], batch["image"][..., 0])


def test_each_side_of_a_pair_learns_from_its_own_first_file(tmp_path):
    depth = BANDS[..., :1].astype(np.float32).repeat(2, axis=0).repeat(2, axis=1)
    for name, content in [("in/a.png", png16(BANDS[..., :3].copy())), ("out/a.npy", npy(depth))]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(content)
    pairs = fl.image_pairs(tmp_path / "in", tmp_path / "out", mode="raw")
    sample = pairs.map([T.RandomCrop(30), T.RandomRotate90()])[0]
    assert (sample["image"].dtype, sample["image"].shape) == (np.uint16, (30, 30, 3))
    assert_same(sample["target"][::2, ::2], sample["image"][..., :1].astype(np.float32))


def test_a_sheet_may_name_arrays(tiles, tmp_path):
    (tmp_path / "labels.csv").write_text("file,label\n2.npy,a\n0.npy,b\n1.tif,a\n")
    dataset = fl.image_folder(tiles, labels=tmp_path / "labels.csv", mode="raw")
    assert_same(dataset[0]["image"], BANDS + np.uint16(2))


def test_a_file_unlike_the_first_is_named(tiles):
    (tiles / "town/3.npy").write_bytes(npy(BANDS[..., :4]))
    with pytest.raises(fl.DataError, match=r"3\.npy.*37x53x4, but 5 channel"):
        fl.Loader(fl.image_folder(tiles, mode="raw"), 4).peek()
    (tiles / "field/0.npy").write_bytes(b"")
    with pytest.raises(fl.DataError, match=r"first file, .*0\.npy.*empty"):
        fl.image_folder(tiles, mode="raw")


def test_other_modes_point_to_raw(tiles):
    with pytest.raises(FileNotFoundError, match='mode="raw"'):
        fl.image_folder(tiles / "town")
    (tiles / "field/1.tif").write_bytes(tiff(BANDS, planarconfig="contig"))
    for name in ("field/0.npy", "field/1.tif"):
        with pytest.raises(fl.DataError, match='mode="raw"'):
            fl.image_files([tiles / name])[0]
    with pytest.raises(ValueError, match="mode must be"):
        fl.image_folder(tiles, mode="RGBA")


def test_a_source_can_give_grey(tmp_path):
    Image.fromarray(scene(9, 13)).save(path := tmp_path / "a.png")
    assert_same(fl.image_files([path], mode="L")[0]["image"], T.Decode("L")(scene(9, 13)))
