"""Users' own code under a `Recorder`, against the same code with nothing patched."""

import copy
import io
import itertools
import pickle
import random
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFile, ImageFilter, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from support import noise, reference

from feedline.io.jpeg_file import JpegFile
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


def test_only_what_is_used_is_decoded(recorder, monkeypatch):
    areas, decode = [], JpegFile.decode
    monkeypatch.setattr(
        JpegFile, "decode", lambda file, window: areas.append(window[2] * window[3]) or decode(file, window)
    )
    recorder.warm_up(), areas.clear()
    steps = v1.Compose([v1.CenterCrop(40), v1.Resize(20), v1.ColorJitter(0.3), v1.ToTensor()])
    content = encode(size=(300, 200))
    recorder.run(lambda: steps(Image.open(io.BytesIO(content)).convert("RGB")))
    assert areas == [40 * 40]


def damaged_files():
    for content in encode(size=(200, 150)), encode("PNG", size=(90, 80)), encode("PNG", "P"):
        yield from (content[:cut] for cut in (len(content) // 2, -30, -13, -2, -1))
        for place in np.random.default_rng(0).integers(20, len(content), 40):
            yield content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :]
        yield content + bytes(5000)


@pytest.mark.parametrize("is_lenient", [False, True])
def test_an_error_comes_at_the_call_that_would_raise_it(recorder, monkeypatch, is_lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)

    def read(content):
        try:
            image = Image.open(io.BytesIO(content)).convert("RGB")
        except Exception as error:
            return type(error)
        return image.crop((3, 4, 30, 20)).tobytes(), image.tobytes()

    with warnings.catch_warnings(action="ignore"):
        assert [recorder.run(read, file) for file in damaged_files()] == [*map(read, damaged_files())]


def test_a_file_is_left_as_pillow_leaves_it(recorder, tmp_path):
    text = b"tEXtlate\0yes"
    chunk = (len(text) - 4).to_bytes(4) + text + zlib.crc32(text).to_bytes(4)
    (tmp_path / "a.png").write_bytes(encode("PNG")[:-12] + chunk + encode("PNG")[-12:])
    (tmp_path / "a.jpg").write_bytes(encode())

    def read(name, draft):
        file = (image := Image.open(tmp_path / name)).fp
        image.draft(*draft), image.load()
        return (
            type(image),
            file.closed,
            image.fp,
            image.tile,
            image.readonly,
            image.info,
            describe(image.copy()),
        )

    for case in ("a.png", (None, None)), ("a.jpg", (None, None)), ("a.jpg", ("L", (20, 20))):
        assert recorder.run(read, *case) == read(*case)


def list_patched():
    owners = Image.Image, JpegImageFile, ImageEnhance.Color, ImageOps, TF, v1.Compose, v2.Compose
    return [dict(vars(owner)) for owner in owners]


def test_nothing_stays_patched_or_lazy(recorder):
    recorder.warm_up()
    before, kept = list_patched(), []

    def fail():
        kept.append(Image.open(io.BytesIO(encode())).crop((0, 0, 9, 9)))
        assert list_patched() != before
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recorder.run(fail)
    assert list_patched() == before
    assert type(kept[0].im) is type(Image.new("L", (1, 1)).im)


def test_other_threads_get_real_pixels(recorder):
    def read():
        return Image.open(io.BytesIO(encode())).convert("RGB")

    def share():
        with ThreadPoolExecutor(1) as pool:
            images = pool.submit(read).result(), pool.submit(read().transpose, 0).result()
        return [(type(image._im), image.tobytes()) for image in images]

    assert recorder.run(share) == share()


def test_what_someone_else_has_patched_is_left_alone(recorder, monkeypatch):
    original = TF.normalize
    monkeypatch.setattr(TF, "normalize", lambda tensor, *more: original(tensor.flip(-1), *more))
    steps, image = v1.Compose([v1.ToTensor(), v1.Normalize(*STATISTICS)]), Image.open(io.BytesIO(encode()))
    assert torch.equal(recorder.run(steps, image), steps(image))
    assert (
        "something else has patched it: torchvision's conversions"
        in [*recording.describe_calls(recorder.calls)][-1]
    )


def test_a_step_may_change_between_samples(recorder):
    def script():
        steps, image = (
            v1.Compose([v1.ToTensor(), v1.Normalize([0, 0, 0], [1, 1, 1])]),
            Image.open(io.BytesIO(encode())),
        )
        results = [steps(image)]
        steps.transforms[1].mean[1] = 3
        results.append(steps(image))
        steps.transforms[1].register_forward_hook(lambda *call: call[2].flip(1))
        return [*map(describe, [*results, steps(image)])]

    assert recorder.run(script) == script()


def test_a_library_that_gives_other_pixels_is_not_patched(recorder, monkeypatch):
    recorder.warm_up()
    (group, *_) = recording._list_groups()
    assert all(each.is_faithful for each in recording._list_groups())
    monkeypatch.setattr(group, "is_faithful", None)
    monkeypatch.setattr("feedline.interop.recording.lazy_core.resizes_down_first", lambda *_: True)
    image = recorder.run(lambda: Image.open(io.BytesIO(encode())).resize((9, 40)).tobytes())
    assert image == Image.open(io.BytesIO(encode())).resize((9, 40)).tobytes()
    assert [*recording.describe_calls(recorder.calls)][-1].endswith("other results than ours: Pillow")


def all_files(damaged):
    rng = random.Random(0)
    return [
        *(draw_file(rng) for _ in range(80)),
        *itertools.islice(damaged, 0, None, 3),
        b"",
        b"\x89PNG",
    ]


def test_opencvs_readers(recorder, tmp_path):
    cv2 = reference("cv2")

    def read(content):
        (path := tmp_path / "file").write_bytes(content)
        flags, array = (-1, 0, 1, 2, 4, 17, 129, 256), np.frombuffer(content, np.uint8)
        images = [cv2.imread(str(path)), cv2.imread(str(tmp_path / "absent")), cv2.imread(path, flags=0)]
        return [*map(describe, images + [attempt(cv2.imdecode, array, each) for each in flags])]

    for content in all_files(damaged_files()):
        assert recorder.run(read, content) == read(content)
    assert recorder.calls["recorded", "files read by cv2"] > 100


@pytest.mark.filterwarnings("ignore")
def test_torchvisions_readers(recorder):
    readers = reference("torchvision.io")

    def read(content):
        file, functions = (
            torch.tensor([*content], dtype=torch.uint8),
            (readers.decode_image, readers.decode_png),
        )
        results = [
            attempt(function, file, mode) for function in functions for mode in ("UNCHANGED", "GRAY", "RGB")
        ]
        return [
            *map(
                describe,
                [
                    *results,
                    attempt(readers.decode_image, file, "RGB", True),
                    attempt(readers.decode_jpeg, file),
                ],
            )
        ]

    # torchvision itself can crash on a damaged PNG.
    for content in all_files(content for content in damaged_files() if content[1:4] != b"PNG"):
        assert recorder.run(read, content) == read(content)
    assert recorder.calls["recorded", "files read by torchvision.io"] > 100


def test_threads_may_share_an_image(recorder):
    def resize_on_threads(content):
        image = Image.open(io.BytesIO(content)).convert("RGB")
        with ThreadPoolExecutor(4) as pool:
            return [*pool.map(lambda side: image.resize((side, side)).tobytes(), [8, 9, 10, 11])]

    expected = resize_on_threads(content := encode(size=(900, 700)))
    for _ in range(5):
        assert recorder.run(resize_on_threads, content) == expected


def test_a_probe_that_records_nothing_does_not_pass(recorder, monkeypatch):
    recorder.warm_up()
    (group,) = (each for each in recording._list_groups() if each.name == "ImageEnhance")
    monkeypatch.setattr(group, "is_faithful", None)
    monkeypatch.setattr("feedline.interop.recording.pillow._read_jpeg", lambda *_: None)
    recorder.warm_up()
    assert group.is_faithful is False


def test_fetches_that_gain_nothing_are_seldom_patched_until_one_does(recorder):
    def is_patched():
        return recording.current.fetch is not None

    assert sum(recorder.run(is_patched) for _ in range(320)) == 32 + 9
    for _ in range(32):
        recorder.run(v1.ToTensor(), Image.new("RGB", (5, 5)))
    assert all(recorder.run(is_patched) for _ in range(32))
