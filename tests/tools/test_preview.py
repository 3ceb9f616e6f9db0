import io

import numpy as np
import pytest
from PIL import Image
from support import MEAN, STD, assert_same, noise
from support.commanding import Commands, write_cifar, write_images

import feedline as fl
from feedline import transforms as T
from feedline.tools import preview

IMAGES = noise(4, 9, 7, 3)
RANDOM = [T.RandomCrop((9, 7), padding=2), T.RandomHorizontalFlip()]
NORMALISING = [T.ToTensor(), T.Normalize(MEAN, STD)]


@pytest.fixture
def dataset():
    return fl.from_arrays({"image": IMAGES, "label": [0, 1, 1, 0]}, classes=["cat", "dog"])


@pytest.fixture
def shown(monkeypatch):
    """Gives the tiles that a notebook's picture is made of."""
    calls, grid = [], preview.draw_grid
    monkeypatch.setattr(
        preview, "draw_grid", lambda *given, **more: calls.append(given[1]) or grid(*given, **more)
    )

    def tiles(dataset):
        assert Image.open(io.BytesIO(dataset._repr_png_())).format == "PNG"
        return calls.pop()

    return tiles


def pixels(tile):
    zoom = preview._SIDE // 9
    return np.asarray(tile.image)[::zoom, ::zoom]


def test_originals_stand_beside_the_first_epochs_of_a_loader(dataset, shown):
    lines = shown(dataset.map(RANDOM + NORMALISING))
    assert [line[0].caption for line in lines] == ["0: cat", "1: dog", "1: dog", "0: cat"]
    loader = fl.Loader(dataset.map(RANDOM), 4, seed=0, fuse=False)
    expected = [IMAGES, *(next(iter(loader))["image"] for _ in range(5))]
    assert_same(np.array([[*map(pixels, line)] for line in lines]), np.stack(expected, axis=1))


@pytest.mark.parametrize(
    "steps",
    [
        [T.Rescale(1 / 255, -3), T.Normalize(MEAN, STD), T.HWC2CHW()],
        [T.Normalize([120, 110, 100], 60)],
        [T.ConvertImageDtype("float64"), T.Normalize(0.5, 0.1)],
        [T.RandomChoice([T.Compose(NORMALISING), T.Compose(NORMALISING)])],
        [lambda image: image / 255, T.Normalize(MEAN, STD)],
        [lambda image: image.astype(np.float32)],
    ],
)
def test_scaling_is_undone(dataset, shown, steps):
    for image, line in zip(IMAGES, shown(dataset.map(steps)), strict=True):
        assert_same(pixels(line[-1]), image)


def test_an_unknown_range_is_stretched(shown):
    image = np.resize(np.array([0, 51, 255], np.uint8), (9, 7, 3))
    ((_, tile, *_),) = shown(fl.from_arrays({"image": [image]}).map(lambda image: image / 50 - 2))
    assert_same(pixels(tile), image)


def test_originals_are_found_behind_caches_and_other_wrappers(dataset, shown):
    inverted = dataset.map([T.RandomInvert(1.0), *NORMALISING])
    both = dataset.map(NORMALISING).cache().concat(inverted).select([5, 2]).with_columns(fold=[0, 1])
    first, second = shown(both.map(T.OneHot(2), "label"))
    assert_same([*map(pixels, first[:2] + second[:2])], [IMAGES[1], 255 - IMAGES[1], IMAGES[2], IMAGES[2]])
    assert first[0].caption == "1: dog"


def test_each_view_is_shown(dataset, shown):
    line, *_ = shown(dataset.map(RANDOM, "image", "a").map(T.RandomVerticalFlip(1.0), "image", "b"))
    assert [tile.caption for tile in line[1:3]] == ["a, epoch 0", "b, epoch 0"]
    assert_same(pixels(line[2]), IMAGES[0, ::-1])


def test_with_no_random_step_nothing_is_repeated(dataset, shown):
    assert [len(shown(each)[0]) for each in (dataset, dataset.map(NORMALISING))] == [1, 2]


def test_a_notebook_falls_back_to_text(dataset, tmp_path):
    assert dataset.keep("label")._repr_png_() is None
    assert dataset.select([])._repr_png_() is None
    with pytest.warns(UserWarning, match=r"no preview.*bad\.png"):
        assert fl.image_folder(write_images(tmp_path, {"a/bad.png": b"no"}))._repr_png_() is None


class TestCommand(Commands):
    def test_the_picture_holds_the_pixels(self, tmp_path):
        records = write_cifar(tmp_path / "data")["test"]
        (tmp_path / "steps.json").write_text(T.Compose([T.RandomVerticalFlip(1.0), *NORMALISING]).to_json())
        arguments = [
            "--split",
            "test",
            "--pipeline",
            "steps.json",
            "--samples",
            "1",
            "--epochs",
            "1",
            "-o",
            "out.png",
            "--json",
        ]
        (row,) = self.feedline("preview", "data", *arguments).json["rows"]
        image = records[row, 1:].reshape(3, 32, 32).transpose(1, 2, 0).repeat(5, 0).repeat(5, 1)
        page = np.asarray(Image.open("out.png"))
        top, left = np.argwhere((page == image[0, 0]).all(axis=2))[0]
        assert_same(page[top : top + 160, left : left + 160], image)
        assert_same(page[top : top + 160, left + 168 : left + 328], image[::-1])

    def test_the_seed_decides_the_picture(self, tmp_path):
        write_images(tmp_path / "photos", {f"{'猫犬'[n % 2] * 60}\n/{n}.png": n for n in range(9)})
        for name, seed in {"a.png": 1, "b.png": 1, "c.png": 2}.items():
            assert self.feedline("preview", "photos", "-o", name, "--seed", seed).out == f"Wrote {name}\n"
        first, again, other = ((tmp_path / f"{name}.png").read_bytes() for name in "abc")
        assert first == again != other

    def test_a_saved_dataset_needs_no_data(self, tmp_path):
        write_cifar(tmp_path / "data")
        (tmp_path / "saved.json").write_text(fl.cifar10("data").select([1, 2]).to_json())
        assert self.feedline("preview", "--pipeline", "saved.json", "-o", "x.JPG", "--json").json["rows"] == [
            0,
            1,
        ]
        assert (tmp_path / "x.JPG").read_bytes().startswith(b"\xff\xd8")

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ("", "Give DATA"),
            ("data -o data/test_batch.bin", "must end in .png"),
            ("data -o data", "is a folder"),
            ("data -o nowhere/out.png", "no folder nowhere"),
            ("data --column imgae", "Did you mean 'image'"),
            ("data --pipeline crop.json", "RandomCrop"),
            ("data --samples 500 --epochs 64", "fewer samples"),
        ],
    )
    def test_mistakes(self, tmp_path, arguments, message):
        write_cifar(tmp_path / "data", rows=7)
        (tmp_path / "crop.json").write_text(T.RandomCrop(64).to_json())
        done = self.feedline("preview", *arguments.split())
        assert done.status == 1
        assert message in done.err
        assert sorted(path.name for path in tmp_path.iterdir()) == ["crop.json", "data"]
