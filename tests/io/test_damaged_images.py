"""Damage is refused, doubt is warned of by name, and `strict=False` takes what Pillow takes."""

import io
import sys
import warnings

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile
from support import assert_same, run_python, shared
from support.jpegs import by_pillow, encoded, scene

import feedline as fl
from feedline import transforms as T
from feedline.tools.check import check_dataset
from feedline.tools.data import DataArgument
from feedline.tools.scan import hide_progress

END = b"\xff\xd9"
PIXELS = scene(123, 161)
SOUND = encoded(PIXELS, quality=90)
KINDS = {
    "baseline": SOUND,
    "restarts": encoded(PIXELS, restart_marker_rows=1),
    "progressive": encoded(PIXELS, progressive=True),
    "grey": encoded(PIXELS, "grey", optimize=True),
}
every_kind = pytest.mark.parametrize("content", KINDS.values(), ids=KINDS)


def after(content, text, replacement):
    start = content.index(text) + len(text)
    return content[:start] + replacement + content[start + len(replacement) :]


def padded(content):
    return content[:-2] + b"twenty-one stray ones" + END


def with_stray_header_bytes(content):
    return content.replace(b"\xff\xdb", b"junk\xff\xdb", 1)


def with_unknown_version(content):
    return after(content, b"JFIF\0", b"\7")


def with_short_metadata(content):
    return content[:2] + b"\xff\xe0\0\6JFIF" + content[2:]


def with_wrong_scan_parameters(content):
    return after(content, b"\xff\xda\0\x0c\3\1\0\2\x11\3\x11", b"\0\0\0")


def verdicts(content):
    """The pixels or None, and the warnings, by each route."""
    dataset = fl.from_sequence([{"image": SOUND}, {"image": content}], "image").map(T.Decode()).select([1])
    routes = [lambda: T.Decode()(content), lambda: dataset[0]["image"]]
    routes.append(lambda: fl.Loader(dataset, 1, workers=0, fuse=False).peek()["image"][0])
    for route in routes:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                pixels = route()
            except fl.DataError:
                pixels = None
        yield pixels, [str(each.message) for each in caught]


def assert_loads(content, sound, warns):
    for pixels, messages in verdicts(content):
        assert_same(pixels, by_pillow(sound))
        assert ["may be damaged" in message for message in messages] == [True] * warns


def assert_refused(content):
    assert [pixels for pixels, _ in verdicts(content)] == [None] * 3


@every_kind
def test_harmless_flaws_load_quietly(content):
    endings = END + b"trailing bytes", bytes(300) + END, b"\xff\xff" + END, bytes(2), bytes(4000)
    flawed = [content[:-2] + ending for ending in endings]
    for each in *flawed, with_unknown_version(content), with_short_metadata(content):
        assert_loads(each, content, warns=False)


@every_kind
@pytest.mark.parametrize("flaw", [padded, with_stray_header_bytes])
def test_a_few_stray_bytes_load_with_a_warning(content, flaw):
    assert_loads(flaw(content), content, warns=True)


@pytest.mark.parametrize(
    "flaw", [with_stray_header_bytes, with_unknown_version, with_short_metadata, with_wrong_scan_parameters]
)
def test_a_flaw_in_the_header_hides_no_loss(flaw):
    assert_same(T.Decode(strict=False)(flaw(SOUND)), by_pillow(SOUND))
    half = flaw(SOUND)[: len(SOUND) // 2]
    for lost in half, half + END, half + bytes(len(SOUND)), half + bytes(len(SOUND)) + END:
        assert_refused(lost)


def test_zeros_do_not_stand_for_whole_scans():
    content = KINDS["progressive"]
    assert_refused(content[: content.rindex(b"\xff\xc4")] + bytes(500))


@every_kind
def test_what_libjpeg_calls_corrupt_never_loads_quietly(content):
    corrupt = 0
    for at in range(1200, len(content) - 600, 331):
        for damaged in content[:at] + bytes(512) + content[at + 512 :], content[:at] + content[at - 400 :]:
            try:
                simplejpeg.decode_jpeg(damaged, strict=True)
            except ValueError:
                corrupt += 1
                told = {(pixels is None, len(messages)) for pixels, messages in verdicts(damaged)}
                assert told in ({(True, 0)}, {(False, 1)}), at
    assert corrupt > 5


def test_loss_is_seen_in_a_sampling_that_only_pillow_takes():
    name = "baseline_32x32x8_ycbcr_2x2_2x1_1x2_interleaved.jpg"
    content = (shared("data/awkward-images") / "jpegsuite" / name).read_bytes()
    assert_loads(content, content, warns=False)
    assert_refused(content[:-200] + END)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "cat").mkdir()
    for name, content in {"a": SOUND, "b": padded(SOUND), "c": SOUND[:5000] + SOUND[3000:]}.items():
        (folder / f"{name}.jpg").write_bytes(content)
    return tmp_path


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"fuse": False}, {"seek_index": False}, {"executor": "processes", "workers": 1}],
)
def test_a_loader_names_each_file_once_wherever_the_crop_falls(photos, options):
    loader = fl.Loader(
        fl.image_folder(photos, classes=["cat"]).map(T.RandomCrop(8)), 3, on_error="skip", **options
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [len(batch["image"]) for _ in range(3) for batch in loader] == [2, 2, 2]
    doubt, skip = (str(each.message) for each in caught)
    assert doubt.startswith(f"sample 1 ({photos / 'cat' / 'b.jpg'}): the image may be damaged")
    assert "c.jpg" in skip
    assert "strict=False" in skip
    assert {each.filename for each in caught} == {__file__}


def test_check_lists_both(photos):
    findings, _ = check_dataset(DataArgument(str(photos)), None, hide_progress)
    assert [each["path"] for each in findings["suspect"]] == [str(photos / "cat" / "b.jpg")]
    assert [each["path"] for each in findings["unreadable"]] == [str(photos / "cat" / "c.jpg")]


def cut_short(kind):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), kind)
    return file.getvalue()[: file.tell() * 2 // 3]


def with_a_bad_checksum():
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "PNG", dpi=(72, 72))
    return after(file.getvalue(), b"pHYs", b"\7")


LOST = {kind: cut_short(kind) for kind in ("JPEG", "PNG", "GIF", "BMP", "TIFF", "PPM")}
LOST |= {"progressive": KINDS["progressive"][:3000], "repeated": SOUND[:5000] + SOUND[3000:]}


@pytest.mark.parametrize("content", [*LOST.values(), with_a_bad_checksum()], ids=[*LOST, "checksum"])
def test_not_strict_takes_what_pillow_can(content, monkeypatch):
    lenient = T.Decode(strict=False)
    found = lenient(content), fl.from_sequence([{"image": content}], "image").map(lenient)[0]["image"]
    assert_refused(content)
    assert not ImageFile.LOAD_TRUNCATED_IMAGES
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert all(np.array_equal(pixels, by_pillow(content)) for pixels in found)


@pytest.mark.parametrize("content", LOST.values(), ids=LOST)
def test_pillows_own_setting_does_not_loosen_ours(content, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_refused(content)


def test_not_strict_still_refuses_what_has_no_pixels():
    for content in b"<html>", SOUND[:100], cut_short("WEBP"):
        with pytest.raises(fl.DataError):
            T.Decode(strict=False)(content)


SHORT_OF_MEMORY = """
import pathlib, resource, sys
import psutil
from feedline.io import codecs

content, decoding = pathlib.Path(sys.argv[1]).read_bytes(), codecs.DecodeOptions(strict=sys.argv[2] == "True")
codecs.read_size(content, decoding)
import simplejpeg

used, (_, hard) = psutil.Process().memory_info().vms, resource.getrlimit(resource.RLIMIT_AS)
for megabytes in [*range(4, 64, 4), 1000]:
    resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, hard))
    try:
        print(codecs.decode(content, decoding).min())
    except MemoryError:
        print("short")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("suffix", ["jpg", "webp", "jp2"])
def test_a_codec_that_runs_out_of_memory_does_not_blame_the_image(suffix, strict, tmp_path):
    options = {"progressive": True, "subsampling": 0, "lossless": True}
    Image.new("RGB", (1501, 1499), (128, 128, 128)).save(path := tmp_path / f"a.{suffix}", **options)
    assert set(run_python(SHORT_OF_MEMORY, path, strict).stdout.split()) == {"short", "128"}
