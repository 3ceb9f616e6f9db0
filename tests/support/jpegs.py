"""Making JPEGs, and decoding them with Pillow and with feedline."""

import io

import numpy as np
from PIL import Image, ImageOps
from support import noise

from feedline.batch.buffers import Buffers
from feedline.batch.lazy import ByteRanges, ImageViews
from feedline.core.errors import RowError
from feedline.io.codecs import DecodeOptions
from feedline.io.decoder import BatchDecoder

SAMPLINGS = "4:4:4", "4:2:2", "4:2:0", "4:4:0", "grey"
UPRIGHT_RGB = DecodeOptions()


def scene(height, width, seed=0, grain=40):
    """Smooth colours, grain and hard edges."""
    coarse = Image.fromarray(noise(height // 9 + 1, width // 9 + 1, 3, seed=seed))
    pixels = np.array(coarse.resize((width, height), Image.BICUBIC), np.int64)
    pixels += (noise(height, width, 3, seed=seed + 1).astype(np.int64) - 128) * grain // 128
    pixels[height // 3 : height // 2, width // 4 :] = 255 * (seed & 1)
    return pixels.clip(0, 255).astype(np.uint8)


def encoded(pixels, sampling="4:2:0", orientation=None, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    if sampling == "grey":
        image.convert("L").save(file, "JPEG", **options)
    elif sampling == "4:4:0":
        # Pillow does not write it, but a 4:2:2 scan with as many MCUs is a valid one.
        image.transpose(Image.TRANSPOSE).save(file, "JPEG", subsampling="4:2:2", **options)
        content = bytearray(file.getvalue())
        at = next(
            found for marker in b"\xc0\xc1\xc2" if (found := content.find(b"\xff%c\0\x11" % marker)) > 0
        )
        content[at + 5 : at + 9] = content[at + 7 : at + 9] + content[at + 5 : at + 7]
        content[at + 11] = 0x12
        return bytes(content)
    else:
        image.save(file, "JPEG", subsampling=sampling, **options)
    return file.getvalue()


def by_pillow(content, decoding=UPRIGHT_RGB):
    image = Image.open(io.BytesIO(content))
    image = ImageOps.exif_transpose(image) if decoding.apply_exif else image
    image.info.pop("transparency", None)
    return np.atleast_3d(image.convert("RGB").convert(decoding.mode))


def by_feedline(contents, index=None, windows=None, decoding=UPRIGHT_RGB):
    """The pictures or their windows, and how many took each route."""
    pictures = BatchDecoder(ByteRanges.from_bytes(contents), decoding, index)
    if windows is None:
        return pictures.decode_all(Buffers()), pictures.counts
    views = pictures.decode(range(len(contents)), np.array(windows), Buffers())
    arrays = [np.empty((height, width, decoding.channels), np.uint8) for _, _, height, width in windows]
    views.copy_into(ImageViews.from_images(arrays))
    return arrays, pictures.counts


def outcome(content, index=None):
    """The pixels' bytes or the error's message."""
    try:
        return by_feedline([content], index)[0][0].tobytes()
    except RowError as error:
        return str(error)


def windows_in(height, width, random):
    """The whole, each corner, a strip along each edge, and a few anywhere."""
    tall, wide = int(random.integers(1, height + 1)), int(random.integers(1, width + 1))
    chosen = [(0, 0, height, width), (0, 0, 1, width), (height - 1, 0, 1, width)]
    chosen += [(0, 0, height, 1), (0, width - 1, height, 1)]
    chosen += [(top, left, tall, wide) for top in (0, height - tall) for left in (0, width - wide)]
    for _ in range(4):
        top, left = int(random.integers(height)), int(random.integers(width))
        chosen.append((top, left, *random.integers(1, [height - top + 1, width - left + 1]).tolist()))
    return chosen


def assert_windows_match(content, index, random, decoding=UPRIGHT_RGB):
    """Without the index, while building it, and from it. Returns the routes of each of the three."""
    expected = by_pillow(content, decoding)
    windows, routes = windows_in(*expected.shape[:2], random), []
    for using in (None, index, index):
        arrays, counts = by_feedline([content] * len(windows), using, windows, decoding)
        for array, (top, left, height, width) in zip(arrays, windows, strict=True):
            assert np.array_equal(array, expected[top : top + height, left : left + width]), (top, left)
        routes.append(next(iter(counts)))  # the first window's: the others share its work
    return routes
