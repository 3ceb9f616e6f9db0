"""Decode, as users reach it: through a direct call, a folder and a Loader."""

import io
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import assert_same, awkward_images, joined, noise
from support.jpegs import encoded, scene
from support.shards import picture

import feedline as fl
from feedline import transforms as T

PHOTO = encoded(scene(41, 67))


def open_upright(path, mode="RGB"):
    with Image.open(path) as image, warnings.catch_warnings(action="ignore"):
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # which Pillow's conversion would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.atleast_3d(image.convert("RGB").convert(mode))


@pytest.fixture(scope="module")
def awkward():
    return awkward_images()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_awkward_file_alone(awkward, mode):
    for path in awkward:
        assert np.array_equal(T.Decode(mode)(path.read_bytes()), open_upright(path, mode)), path


@pytest.mark.parametrize("fuse", [True, False])
def test_every_awkward_file_in_shared_batches(awkward, fuse):
    dataset = fl.image_files(awkward).map(T.Resize((23, 31), "nearest"))
    for path, image in zip(awkward, joined(fl.Loader(dataset, 50, fuse=fuse))["image"], strict=True):
        expected = Image.fromarray(open_upright(path)).resize((31, 23), Image.NEAREST)
        assert np.array_equal(image, expected), path


def write_images(tmp_path, *contents):
    for number, content in enumerate(contents):
        (tmp_path / f"{number}.jpg").write_bytes(content)
    return fl.image_files([tmp_path / f"{number}.jpg" for number in range(len(contents))])


def load_first_image(dataset, **options):
    return fl.Loader(dataset, 1, workers=0, **options).peek()["image"][0]


def test_it_goes_by_content_not_by_name(tmp_path):
    assert_same(load_first_image(write_images(tmp_path, picture(3, "PNG"))), noise(9, 13, 3, seed=3))


def test_bytes_may_come_in_any_wrapper():
    for content in (bytearray(PHOTO), np.frombuffer(PHOTO, np.uint8)):
        assert_same(T.Decode()(content), open_upright(io.BytesIO(PHOTO)))


def test_pixels_pass_through():
    image = noise(9, 13, 3)
    assert_same(T.Decode()(image), image)
    assert_same(T.Decode("L")(image), np.atleast_3d(Image.fromarray(image).convert("L")))


@pytest.mark.parametrize("fuse", [True, False])
def test_options_replace_the_decoding_that_a_source_adds(tmp_path, fuse):
    dataset = write_images(tmp_path, content := encoded(scene(41, 67), orientation=6))
    assert load_first_image(dataset, fuse=fuse).shape == (67, 41, 3)
    stored = Image.open(io.BytesIO(content))
    assert_same(load_first_image(dataset.map(T.Decode(apply_exif=False)), fuse=fuse), np.asarray(stored))
    assert_same(
        load_first_image(dataset.map(T.Decode("L")), fuse=fuse), open_upright(io.BytesIO(content), "L")
    )


@pytest.mark.parametrize(
    "derive",
    [
        lambda dataset: dataset.select([0]),
        lambda dataset: dataset.concat(dataset),
        lambda dataset: dataset.with_columns(fold=[1]).keep("image"),
    ],
    ids=["select", "concat", "with_columns"],
)
def test_options_still_count_on_a_derived_dataset(tmp_path, derive):
    dataset = derive(write_images(tmp_path, encoded(scene(41, 67), orientation=6)))
    assert load_first_image(dataset.map(T.Decode(apply_exif=False))).shape == (41, 67, 3)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(("reduce", "scale"), [(False, 1), (True, 2), (100, 8), (260, 2), (2000, 1)])
def test_reduce_is_jpegs_scaled_decoding(tmp_path, reduce, scale, fuse):
    dataset = write_images(tmp_path, content := encoded(scene(1031, 1205))).map(T.Decode(reduce=reduce))
    image = Image.open(io.BytesIO(content))
    image.draft(None, (1205 // scale, 1031 // scale))
    assert image.height == -(-1031 // scale)
    assert_same(load_first_image(dataset, fuse=fuse), np.asarray(image))
    cropped = load_first_image(dataset.map(T.CenterCrop((20, 30))), fuse=fuse)
    assert_same(cropped, T.CenterCrop((20, 30))(np.asarray(image)))


def test_reduce_leaves_other_formats_whole():
    assert T.Decode(reduce=16)(picture(0, size=(64, 80))).shape == (64, 80, 3)


@pytest.fixture
def damaged(tmp_path):
    """Rows 0, 2, 3 and 5 cannot be read."""
    dataset = write_images(tmp_path, b"", PHOTO, PHOTO[:-300], b"<html>", picture(1), PHOTO, PHOTO)
    (tmp_path / "5.jpg").unlink()
    return dataset.with_columns(row=np.arange(7)).map(T.RandomResizedCrop(8))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(("row", "cause"), [(0, "empty"), (2, "truncated"), (3, "<html>"), (5, "")])
def test_a_bad_file_is_named(damaged, row, cause, fuse):
    with pytest.raises(fl.DataError, match=rf"{row}\.jpg.*{cause}"):
        fl.Loader(damaged.select([1, 4, row, 6]), 4, workers=0, fuse=fuse).peek()


@pytest.mark.parametrize("fuse", [True, False])
def test_skipping_bad_files_changes_no_other_sample(damaged, tmp_path, fuse):
    loader = fl.Loader(damaged, 4, seed=0, workers=0, on_error="skip", fuse=fuse)
    with pytest.warns(UserWarning, match=r"\.jpg"):
        batch = joined(loader)
    assert batch["row"].tolist() == [1, 4, 6]
    assert sorted((row, path) for row, path, _ in loader.skipped) == [
        (row, str(tmp_path / f"{row}.jpg")) for row in (0, 2, 3, 5)
    ]
    for row in (0, 2, 3, 5):
        (tmp_path / f"{row}.jpg").write_bytes(PHOTO)
    assert_same(batch["image"], joined(fl.Loader(damaged, 7, seed=0, workers=0))["image"][[1, 4, 6]])


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("steps", [[T.Decode()], [T.Resize(20), T.ToTensor()]])
def test_unequal_sizes_name_two_files_and_the_remedy(tmp_path, steps, fuse):
    dataset = write_images(tmp_path, PHOTO, PHOTO, picture(0)).map(steps)
    with pytest.raises(fl.DataError, match=r"0\.jpg.*2\.jpg.*T\.Resize\(\(height, width\)\) or a crop"):
        fl.Loader(dataset, 3, workers=0, fuse=fuse).peek()


def test_mistakes_name_the_remedy():
    with pytest.raises(fl.DataError, match=r"fl\.image_files"):
        T.Decode()("cat.jpg")
    with pytest.raises(fl.DataError, match=r"T\.Decode\(\) before it"):
        T.Resize(8)(PHOTO)
