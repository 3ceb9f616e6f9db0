import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support import noise, shared
from support.commanding import Commands, write_cifar, write_images
from support.jpegs import by_pillow, encoded, scene

import feedline as fl
from feedline import transforms as T


def assert_measures(found, images, scale=255):
    pixels = np.concatenate([image.reshape(-1, image.shape[-1]) for image in images]).astype(float) / scale
    np.testing.assert_allclose(found["mean"], pixels.mean(axis=0), rtol=1e-10)
    np.testing.assert_allclose(found["std"], pixels.std(axis=0), rtol=1e-10)
    assert found["images"] == len(images)


def test_real_cifar_has_the_published_values():
    found = fl.stats(fl.cifar10(shared("data/cifar-10-batches-bin")))
    assert np.round(found["mean"], 4).tolist() == [0.4937, 0.4841, 0.4480]
    assert np.round(found["std"], 4).tolist() == [0.2474, 0.2440, 0.2617]


def test_every_pixel_counts_once_whatever_the_sizes_and_order():
    images = [noise(3 + n, 205 - 2 * n, 3, seed=n) // (1 + n % 5) for n in range(101)]
    dataset = fl.from_arrays({"image": images})
    assert_measures(found := fl.stats(dataset), images)
    assert found["height"] == {"min": 3, "p5": 8, "median": 53, "p95": 98, "max": 103}
    assert found["width"] == {"min": 5, "p5": 15, "median": 105, "p95": 195, "max": 205}
    assert fl.stats(dataset.select(slice(None, None, -1))) == found


def test_steps_layouts_and_dtypes():
    images = noise(2500, 7, 5, 3)
    dataset = fl.from_arrays({"image": images})
    found = fl.stats(dataset)
    assert fl.stats(dataset.map(T.PILToTensor())) == found
    assert_measures(fl.stats(dataset.map(T.CenterCrop(3))), images[:, 2:5, 1:4])
    assert_measures(fl.stats(fl.from_arrays({"x": images[..., 0]})), images[..., :1])
    far_from_zero = images + 1e9
    assert_measures(fl.stats(fl.from_arrays({"image": far_from_zero[:9]})), far_from_zero[:9], scale=1)
    normalised = fl.stats(dataset.map([T.ToTensor(), T.Normalize(found["mean"], found["std"])]))
    np.testing.assert_allclose([normalised["mean"], normalised["std"]], [[0] * 3, [1] * 3], atol=1e-6)


def test_files_of_every_kind_and_orientation_are_measured_as_pillow_shows_them(tmp_path):
    (folder := tmp_path / "any").mkdir()
    for turn in range(1, 9):
        (folder / f"{turn}.jpg").write_bytes(encoded(scene(20 + turn, 71, seed=turn), orientation=turn))
    for number, extension in enumerate(["bmp", "gif", "jpeg", "png", "ppm", "tiff", "webp"]):
        image = Image.fromarray(scene(37, 50 + number, seed=number))
        image.save(folder / f"colour.{extension}")
        image.convert("L").save(folder / f"grey.{extension}")
    images = [by_pillow(path.read_bytes()) for path in folder.iterdir()]
    assert_measures(found := fl.stats(dataset := fl.image_folder(tmp_path)), images)
    assert (found["height"]["max"], found["width"]["min"]) == (71, 25)
    assert fl.stats(dataset.map(T.RandomVerticalFlip())) == found
    padded = [np.pad(image, ((2, 2), (2, 2), (0, 0)), constant_values=9) for image in images]
    assert_measures(fl.stats(dataset.map(T.Pad(2, fill=9))), padded)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_large_white_image_overflows_nothing(channels):
    found = fl.stats(fl.from_arrays({"image": np.full((1, 70_000, 3, channels), 255, np.uint8)}))
    assert (found["mean"], found["std"]) == ([1] * channels, [0] * channels)


def test_memory_does_not_follow_the_dataset(monkeypatch):
    monkeypatch.setattr("feedline.tools.scan.count_usable_cpus", lambda: 2)
    dataset = fl.from_arrays({"image": noise(1, 256, 256, 3)}).select([0] * 600)  # 118 MB
    fl.stats(dataset.select([0, 1]))
    tracemalloc.start()
    try:
        fl.stats(dataset)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": np.zeros((0, 2, 2, 3), np.uint8)}, "no rows"),
        ({"image": [noise(2, 2, 3), noise(2, 2, 1)]}, "1, 3 channels"),
        ({"image": np.array([0, 1, np.nan]).reshape(3, 1, 1, 1)}, "sample 2: .* NaN"),
        ({"label": [1, 2]}, "'label' is int64"),
        ({"left": noise(1, 2, 2, 3), "right": noise(1, 2, 2, 3)}, "Several .*'left'.*'right'.*column="),
    ],
)
def test_what_cannot_be_measured_is_refused(columns, message):
    with pytest.raises(fl.DataError, match=message):
        fl.stats(fl.from_arrays(columns))


def test_a_column_can_be_chosen():
    dataset = fl.from_arrays({"left": noise(2, 3, 5, 3), "right": (right := noise(2, 3, 5, 3, seed=1))})
    assert_measures(fl.stats(dataset, column="right"), right)
    with pytest.raises(ValueError, match="Did you mean 'right'"):
        fl.stats(dataset, column="rigth")
    with pytest.raises(TypeError, match=r"fl\.open"):
        fl.stats("data")


class TestCommand(Commands):
    def test_json_of_each_split(self, tmp_path):
        for split, records in write_cifar(tmp_path / "data").items():
            found = self.feedline("stats", "data", "--json", *(["--split", "test"] * (split == "test"))).json
            assert found["split"] == split
            assert_measures(found, records[:, 1:].reshape(-1, 3, 1024).swapaxes(1, 2))

    def test_the_last_line_can_be_pasted(self, tmp_path):
        images = {"a/1.png": noise(5, 9, 3), "b/2.png": noise(11, 3, 3, seed=1)}
        done = self.feedline("stats", write_images(tmp_path / "photos", images))
        assert_measures(found := fl.stats(fl.image_folder("photos", decode=False)), images.values())
        assert eval(done.out.splitlines()[-1]) == T.Normalize(*np.round([found["mean"], found["std"]], 4))
        assert "height  5 to 11" in done.out

    def test_a_bad_file_is_named_as_text(self, tmp_path):
        done = self.feedline("stats", write_images(tmp_path, {"a/1.png": 1, "b/[red]\x1b[2J.png": b"no"}))
        assert (done.status, done.out) == (1, "")
        assert r"[red]\x1b[2J.png" in done.err
        assert "feedline check" in done.err
