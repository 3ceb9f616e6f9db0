"""The patches of Pillow: files that load as records, and the few functions that would otherwise force the pixels."""

import functools
import io
import math
import sys
import weakref
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps, _imaging
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from feedline.engine import replay
from feedline.interop.pillow_releases import rounds_blends
from feedline.interop.recording.lazy_core import (
    AdoptedCore,
    LazyCore,
    are_integers,
    get_lazy_core,
    make_real_core,
)
from feedline.interop.recording.patches import DECLINED, FORCED, RECORDED, Fetch, Patch, PatchGroup, current
from feedline.io.decoder import decode_png
from feedline.io.jpeg_file import JpegFile
from feedline.io.raw import get_raw_mode
from feedline.kernels.edits import Kind, Rounding

_CORE_USERS = {"convert", "copy", "crop", "filter", "getpalette", "load", "point", "resize", "transpose"}
"""The methods of `Image` that only call their core, and so can be given a record."""
_BLURS = ImageFilter.GaussianBlur, ImageFilter.BoxBlur
_MIN_ADOPTED_AREA = 96 * 96
_ENHANCERS = {
    ImageEnhance.Brightness: Kind.BRIGHTNESS,
    ImageEnhance.Color: Kind.SATURATION,
    ImageEnhance.Contrast: Kind.CONTRAST,
    ImageEnhance.Sharpness: Kind.SHARPNESS,
}
_PNG_LAYOUTS = {"L", "LA", "P", "P;1", "P;2", "P;4", "RGB", "RGBA"}
"""Those in which Pillow gives the samples as they are stored."""


def make_groups() -> list[PatchGroup]:
    images = [Patch(Image.Image, "im", _guard_core), Patch(Image.Image, "tobytes", _to_bytes)]
    images += [Patch(JpegImageFile, "load", _load_file), Patch(PngImageFile, "load", _load_file)]
    enhancers = [
        Patch(cls, "__init__", functools.partial(_begin_enhancing, kind)) for cls, kind in _ENHANCERS.items()
    ]
    enhancers += [Patch(ImageEnhance._Enhance, "enhance", _enhance), Patch(vars(Image), "blend")]
    return [
        PatchGroup("Pillow", images, _probe_images),
        PatchGroup("ImageEnhance", enhancers, _probe_enhancers),
        PatchGroup("ImageOps.expand", [Patch(vars(ImageOps), "expand", _expand)], _probe_expand),
    ]


def realize_survivors(fetch: Fetch) -> None:
    """Give real pixels to the images that outlive a fetch, since nothing guards their cores after it."""
    for reference in fetch.images:
        image: Any = reference()
        if image is not None and type(image._im) is LazyCore:
            image._im = image._im.realize("an image that is kept")


def make_image(core: LazyCore) -> Image.Image:
    """Return an image of this core that has no `info`, as from `Image.new`."""
    return Image.Image()._new(core)  # type: ignore[arg-type]


def _guard_core(original: Any) -> property:
    """Return the property `Image.im`, which shows a record only to the code that is known to take one."""
    pillow = vars(Image)

    def get_core(image: Any) -> Any:
        core, caller = original.fget(image), sys._getframe(1)
        name = caller.f_code.co_name if caller.f_globals is pillow else ""
        if name == "filter" and type(caller.f_locals["filter"]) not in _BLURS:
            name = ""
        if type(core) is LazyCore:
            if name not in _CORE_USERS or core.real is not None or current.fetch is None:
                image._im = core = core.realize()
        elif name == "filter" or (name == "resize" and caller.f_locals["resample"]):
            pays = core.mode in ("L", "RGB") and math.prod(core.size) >= _MIN_ADOPTED_AREA
            return AdoptedCore(image, core) if pays and current.fetch else core
        return core

    def set_core(image: Any, core: Any) -> None:
        if type(core) is LazyCore:
            assert current.fetch
            current.fetch.images.append(weakref.ref(image))
        original.fset(image, core)

    return property(get_core, set_core)


def _to_bytes(fetch: Fetch, image: Image.Image, *arguments: Any, **keywords: Any) -> Any:
    if arguments or keywords or not (core := get_lazy_core(image)):
        return NotImplemented
    fetch.calls[FORCED, "np.array or tobytes"] += 1
    return core.pixels.to_array().tobytes()


def _load_file(fetch: Fetch, image: Any) -> Any:
    """Load a sound file as a record. Pillow gets any other, so that it raises its own error, and now."""
    if image._im is not None or len(image.tile) != 1:
        return NotImplemented
    file, (_, extent, offset, layout) = image.fp, image.tile[0]
    is_plain = isinstance(file, io.IOBase) and type(image).__module__.startswith("PIL.")
    core = None
    if is_plain and not image.decoderconfig and extent in (None, (0, 0, *image.size)):
        limit = file.tell() + 5 * image.width * image.height + 2**16  # it may begin a far longer stream
        file.seek(0)
        content = file.read(limit)
        if isinstance(image, PngImageFile):
            core = _read_png(content, image.mode) if get_raw_mode(image) in _PNG_LAYOUTS else None
        elif offset == 0 and layout == (image.mode, ""):
            core = _read_jpeg(fetch, content, image.mode)
    is_read = core is not None and core.size == image.size
    fetch.calls[RECORDED if is_read else DECLINED, f"{image.format} files"] += 1
    if not is_read:
        return NotImplemented
    # The rest is what `ImageFile.load` does around its decoder. A PNG's `load_end` reads the chunks that follow.
    image.im, image.map = core, None
    image.load_prepare()
    file.seek(offset)
    image.tile, image.readonly = [], 0
    image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None
    return Image.Image.load(image)


def _read_jpeg(fetch: Fetch, content: bytes, mode: str) -> LazyCore | None:
    file = JpegFile(content, fetch.index)
    if file.is_supported and {1: "L", 3: "RGB"}.get(file.channels) == mode and file.check():
        return LazyCore(replay.Decoded(file, fetch.usage), mode)
    return None


def _read_png(content: bytes, mode: str) -> Any:
    if (samples := decode_png(content)) is None:
        return None
    if "A" in mode:
        return make_real_core(samples, mode)
    palette = _imaging.new("P", (1, 1)) if mode == "P" else None
    return LazyCore(replay.Stored(np.atleast_3d(samples)), mode, palette)


def _begin_enhancing(kind: Kind, fetch: Fetch, enhancer: Any, image: Image.Image) -> Any:
    core = get_lazy_core(image)
    if not core or core.mode not in ("RGB", "L" * (kind != Kind.SATURATION)) or "transparency" in image.info:
        return NotImplemented
    degenerate = core.derive(replay.Edited(core.pixels, kind, 0.0))
    degenerate.blend = core.pixels, kind
    keeps_info = kind in (Kind.SATURATION, Kind.SHARPNESS)
    enhancer.image = image
    enhancer.degenerate = image._new(degenerate) if keeps_info else make_image(degenerate)  # type: ignore[arg-type]
    if kind == Kind.SATURATION:
        enhancer.intermediate_mode = "L"
    return None


def _enhance(fetch: Fetch, enhancer: Any, factor: Any) -> Any:
    degenerate, core = get_lazy_core(enhancer.degenerate), get_lazy_core(enhancer.image)
    is_usual = isinstance(factor, int | float) and abs(factor) < 256
    if not (is_usual and core and degenerate and degenerate.blend and degenerate.blend[0] is core.pixels):
        return NotImplemented
    fetch.calls[RECORDED, "ImageEnhance"] += 1
    rounding = Rounding.NEAREST if rounds_blends() else Rounding.DOWN
    return enhancer.degenerate._new(core.derive(replay.Edited(*degenerate.blend, factor, rounding)))


def _expand(fetch: Fetch, image: Image.Image, border: Any = 0, fill: Any = 0) -> Any:
    sides = border if type(border) is tuple else (border,)
    core = get_lazy_core(image)
    if not core or len(sides) not in (1, 2, 4) or not are_integers(*sides) or min(sides) < 0:
        return NotImplemented
    if fill is None or (core.mode == "P" and not are_integers(fill)):
        return NotImplemented
    # Pillow itself settles the colour, the palette and `info`, by expanding one real pixel.
    result: Any = ImageOps.expand(image._new(core.make_blank()), (1, 0, 0, 0), fill)
    left, top, right, bottom = map(int, sides * (4 // len(sides)))
    window = -top, -left, top + image.height + bottom, left + image.width + right
    if not (padded := core.show_window(window, result.getpixel((0, 0)))):
        return NotImplemented
    fetch.calls[RECORDED, "ImageOps.expand"] += 1
    result.im = LazyCore(padded.pixels, core.mode, result.im.crop((0, 0, 1, 1)) if core.mode == "P" else None)
    result._size = padded.size
    return result


def make_probe_file(format: str, mode: str = "RGB") -> bytes:
    """Return a small file of noise, on which patches are tried."""
    noise, file = np.random.default_rng(0).integers(0, 256, (53, 47, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).convert(mode).save(file, format)
    return file.getvalue()


def open_probe_image(format: str = "JPEG", mode: str = "RGB") -> Image.Image:
    return Image.open(io.BytesIO(make_probe_file(format, mode)))


def describe_image(image: Image.Image) -> tuple[object, ...]:
    return image.mode, image.size, image.info, image.tobytes(), image.getpalette()


def _probe_images() -> object:
    photo, mask = open_probe_image(), open_probe_image("PNG", "P")
    sizes = (31, 29), (40, 9), (44, 47), (44, 46), (90, 52), (90, 53), (12, 80)
    images = [photo.resize(size, resample) for size in sizes for resample in range(5)]
    images += [photo.filter(blur(1.7)) for blur in _BLURS]
    images += [photo.crop((-3, 5, 30, 60)).convert("L"), ImageOps.invert(photo), mask.resize((31, 80))]
    return [*map(describe_image, images)]


def _probe_enhancers() -> object:
    photo = open_probe_image()
    return [describe_image(cls(photo).enhance(factor)) for cls in _ENHANCERS for factor in (0.3, 1.7)]


def _probe_expand() -> object:
    return [
        describe_image(ImageOps.expand(open_probe_image("PNG", mode), (1, 2), 7)) for mode in ("P", "RGB")
    ]
