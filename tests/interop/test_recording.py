"""Users' own code under a `Recorder`, against the same code with nothing patched."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from support import noise, reference

from feedline.io.seek_index import SeekIndex

torch, v1 = reference("torch"), reference("torchvision.transforms")
v2, TF = reference("torchvision.transforms.v2"), reference("torchvision.transforms.functional")
recording = reference("feedline.interop.recording.recorder")
KINDS = [("JPEG", "RGB")] * 4 + [("JPEG", "L"), ("JPEG", "CMYK"), ("WEBP", "RGB")]
KINDS += [("PNG", mode) for mode in ("RGB", "RGB", "L", "P", "P", "RGBA", "LA", "1", "I;16")]


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(recording, "_has_kernels", True)  # so wait for them
    return recording.Recorder(SeekIndex())


def encode(format="JPEG", mode="RGB", size=(67, 45), seed=0, **options):
    image = Image.fromarray(noise(size[1] // 3 + 1, size[0] // 3 + 1, 3, seed=seed)).resize(size)
    image = image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def draw_file(rng):
    format, mode = rng.choice(KINDS)
    size = [rng.choice([1, 2, rng.randint(3, 40), *[rng.randint(17, 200)] * 5]) for _ in range(2)]
    (exif := Image.Exif())[274] = rng.choice([1, 1, 3, 6, 8])
    options = {"exif": exif, "progressive": rng.random() < 0.1, "subsampling": rng.randint(0, 2)}
    if format == "PNG" and mode in ("P", "L") and rng.random() < 0.3:
        options["transparency"] = 3
    return encode(format, mode, tuple(size), rng.randrange(99), **options)


def draw_box(rng, image, reach=0):
    xs, ys = (sorted(rng.randint(-reach, side + reach) for _ in range(2)) for side in image.size)
    return xs[0], ys[0], xs[1] + 1, ys[1] + 1


def draw_size(rng):
    return rng.randint(1, 150), rng.randint(1, 150)


def edited(image, edit):
    edit(image)
    return image


def set_pixel(image):
    access = image.load()
    access[0, 0] = access[image.width - 1, image.height - 1]


ENHANCERS = ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness
RECORDED_CALLS = [
    lambda rng, image: image.convert(rng.choice(["RGB", "RGB", "L"])),
    lambda rng, image: image.copy(),
    lambda rng, image: image.crop(draw_box(rng, image)),
    lambda rng, image: image.crop(draw_box(rng, image, 30)),
    lambda rng, image: image.resize(draw_size(rng), rng.randrange(5)),
    lambda rng, image: image.resize(draw_size(rng)),
    lambda rng, image: image.transpose(rng.randrange(7)),
    lambda rng, image: image.filter(
        ImageFilter.GaussianBlur(rng.choice([rng.uniform(0, 3), (0, 9), 2, 23.9]))
    ),
    lambda rng, image: image.filter(ImageFilter.BoxBlur(rng.uniform(0, 5))),
    lambda rng, image: rng.choice(ENHANCERS)(image).enhance(rng.choice([0, 1, *[rng.uniform(-1, 3)] * 4])),
    lambda rng, image: ImageOps.expand(
        image, rng.choice([3, (0, 5), (1, 0, 40, 2)]), rng.choice([0, 255, "red"])
    ),
    lambda rng, image: ImageOps.solarize(image, rng.randrange(256)),
    lambda rng, image: ImageOps.exif_transpose(image),
    lambda rng, image: rng.choice([TF, v2.functional]).adjust_hue(image, rng.uniform(-0.5, 0.5)),
    lambda rng, image: rng.choice([v1, v2]).ColorJitter(0.4, 0.4, 0.4, 0.1)(image),
    lambda rng, image: rng.choice([v1, v2]).Grayscale(rng.choice([1, 3]))(image),
    lambda rng, image: rng.choice([v1, v2]).RandomResizedCrop(rng.randint(8, 99))(image),
    lambda rng, image: rng.choice([v1, v2]).Pad(4, rng.randrange(256))(image),
]
OTHER_CALLS = [
    lambda rng, image: image.convert(rng.choice(["RGBA", "P", "HSV", "1", "F", "nonsense"])),
    lambda rng, image: image.resize(draw_size(rng), 5),
    lambda rng, image: image.resize(rng.choice([(0, 4), (4.0, 4), (3,), np.array([9, 7])])),
    lambda rng, image: image.resize(draw_size(rng), box=(0, 0, 0.9, 0.7)),
    lambda rng, image: image.crop(rng.choice([(2, 2, 2, 9), (0.4, 0.6, 7.5, 8.5), (5, 5, 1, 1)])),
    lambda rng, image: image.rotate(rng.choice([90, 180, 17]), expand=rng.random() < 0.5),
    lambda rng, image: image.filter(rng.choice([ImageFilter.SHARPEN, ImageFilter.GaussianBlur(30)])),
    lambda rng, image: image.point(lambda level: level * 1.3 - 9),
    lambda rng, image: ImageChops.add(image, image.transpose(0)),
    lambda rng, image: ImageOps.expand(image, -1),
    lambda rng, image: rng.choice(ENHANCERS)(image).degenerate,
    lambda rng, image: edited(image, lambda it: it.thumbnail((20, 20))),
    lambda rng, image: edited(image, lambda it: it.paste(it.transpose(1), (3, 4))),
    lambda rng, image: edited(image, lambda it: it.putpalette(bytes(range(255, 15, -1)))),
    lambda rng, image: edited(image, lambda it: ImageDraw.Draw(it).line((0, 0, 30, 20), 9)),
    lambda rng, image: edited(image, lambda it: ImageOps.exif_transpose(it, in_place=True)),
    lambda rng, image: edited(image, set_pixel),
    lambda rng, image: pickle.loads(pickle.dumps(image)),
    lambda rng, image: copy.deepcopy(image),
    lambda rng, image: Image.fromarray(np.asarray(image)),
    lambda rng, image: rng.choice([v1, v2]).RandAugment()(image),
]
STATISTICS = [0.4, 0.5, 0.6], [0.2, 0.3, 0.1]
ENDINGS = [
    lambda image: image,
    np.array,
    TF.pil_to_tensor,
    lambda image: TF.normalize(TF.to_tensor(image), *STATISTICS),
    v1.Compose([v1.ToTensor(), v1.Normalize(*STATISTICS)]),
    v1.Compose([v1.ToTensor(), v1.Normalize(0.5, 0.25, inplace=True)]),
    v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.RandomErasing(1)]),
    v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)]),
    v2.Compose([v2.ToImage()]),
    v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*STATISTICS)]),
    v2.Compose([v2.PILToTensor(), v2.ToDtype({torch.Tensor: torch.float32}), v2.ToPureTensor()]),
]


def describe(value):
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.getpalette(), value.tobytes()
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.stride(), value.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.flags.writeable, value.tobytes()
    return value


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error)


def run_program(seed):
    """Make random calls, each on one of the images so far. Returns each error, and an ending of some images."""
    rng, results = random.Random(seed), []
    torch.manual_seed(seed)
    images = [Image.open(io.BytesIO(draw_file(rng)))]
    for _ in range(rng.randint(1, 8)):
        call = rng.choice(RECORDED_CALLS if rng.random() < 0.85 else OTHER_CALLS)
        result = attempt(call, rng, rng.choice(images[-2:]))
        (images if isinstance(result, Image.Image) else results).append(result)
    return results + [attempt(rng.choice(ENDINGS), image) for image in [images[-1], rng.choice(images)]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 1500, 250))
def test_random_programs(recorder, first):
    for seed in range(first, first + 250):
        expected = [*map(describe, run_program(seed))]
        assert [*map(describe, recorder.run(run_program, seed))] == expected, seed
    recorded = {name for outcome, name in recorder.calls if outcome == "recorded"}
    assert recorded >= {"JPEG files", "PNG files", "resize", "gaussian_blur", "adjust_hue", "tensors"}
    assert recorded >= {"ImageEnhance", "ImageOps.expand", "point", "convert", "normalize"}
