"""The patches of OpenCV's and torchvision's readers, which get our decoders and still return real arrays."""

import functools
import os
from typing import Any

import numpy as np
import torch

from feedline.core.spec import Array
from feedline.engine import replay
from feedline.interop.recording.patches import DECLINED, RECORDED, Fetch, Patch, PatchGroup
from feedline.interop.recording.pillow import make_probe_file
from feedline.io.decoder import decode_png
from feedline.io.jpeg_file import JpegFile

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"
_PLAIN_PNGS = b"\x08\x00", b"\x08\x02", b"\x08\x06"  # the depth and colour type of 8-bit grey, RGB and RGBA
_OPENCV_MODES = {-1: "as stored", 0: "grey", 1: "BGR", 128: "grey", 129: "BGR", 256: "RGB", 384: "RGB"}
_TORCHVISION_MODES = {0: "as stored", 1: "grey", 3: "RGB"}


def make_opencv_groups() -> list[PatchGroup]:
    import cv2

    def probe() -> object:
        files = [np.frombuffer(content, np.uint8) for content in _make_probe_files()]
        return [np.asarray(cv2.imdecode(file, flags)).tobytes() for file in files for flags in (-1, 0, 1)]

    patches = [Patch(vars(cv2), "imread", _imread), Patch(vars(cv2), "imdecode", _imdecode)]
    return [PatchGroup("OpenCV's readers", patches, probe)]


def make_torchvision_groups() -> list[PatchGroup]:
    def probe() -> object:
        files = [torch.frombuffer(bytearray(content), dtype=torch.uint8) for content in _make_probe_files()]
        images = [torch.ops.image.decode_image(file, mode, False) for file in files for mode in (0, 1, 3)]
        return [(image.stride(), image.numpy().tobytes()) for image in images]

    # The operators are patched, since scripts import `read_image` and the others by name.
    operators = {"decode_image": (_JPEG, _PNG), "decode_jpeg": (_JPEG,), "decode_png": (_PNG,)}
    patches = [
        Patch(vars(torch.ops.image), name, functools.partial(_decode_tensor, signatures))
        for name, signatures in operators.items()
        if hasattr(torch.ops.image, name)
    ]
    return [PatchGroup("torchvision's readers", patches, probe)]


def _imread(fetch: Fetch, filename: Any = None, flags: Any = 1, *more: Any, **keywords: Any) -> Any:
    if more or keywords or not isinstance(filename, str | os.PathLike) or not os.path.isfile(filename):
        return NotImplemented
    try:
        with open(filename, "rb", buffering=0) as file:
            if not file.read(len(_PNG)).startswith((_JPEG, _PNG)):
                return NotImplemented
            file.seek(0)
            content = file.read()
    except OSError:
        return NotImplemented
    return _decode_as_opencv(fetch, content, flags)


def _imdecode(fetch: Fetch, buf: Any = None, flags: Any = None, *more: Any, **keywords: Any) -> Any:
    if more or keywords or type(buf) is not np.ndarray or (buf.dtype, buf.ndim) != (np.uint8, 1):
        return NotImplemented
    return _decode_as_opencv(fetch, buf.tobytes(), flags)


def _decode_as_opencv(fetch: Fetch, content: bytes, flags: Any) -> Any:
    import cv2

    mode = _OPENCV_MODES.get(flags) if type(flags) is int else None
    if flags in (256, 384) and not hasattr(cv2, "IMREAD_COLOR_RGB"):
        mode = None
    if (image := _decode(fetch, content, mode, "cv2")) is None:
        return NotImplemented
    channels = image.shape[2]
    if channels == 1:
        return (
            image[..., 0].copy() if mode in ("as stored", "grey") else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
        )
    if channels == 4:
        conversions = {"as stored": cv2.COLOR_RGBA2BGRA, "BGR": cv2.COLOR_RGBA2BGR, "RGB": cv2.COLOR_RGBA2RGB}
        return cv2.cvtColor(image, conversions[str(mode)])
    return np.require(image, requirements="O") if mode == "RGB" else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)


def _decode_tensor(signatures: tuple[bytes, ...], fetch: Fetch, *arguments: Any, **keywords: Any) -> Any:
    if keywords or len(arguments) != 3:
        return NotImplemented
    file, number, _ = arguments
    is_bytes = type(file) is torch.Tensor and (file.dtype, file.ndim, file.is_cpu) == (torch.uint8, 1, True)
    if not (is_bytes and file.is_contiguous() and (content := file.numpy().tobytes()).startswith(signatures)):
        return NotImplemented
    mode = _TORCHVISION_MODES.get(number)
    if (image := _decode(fetch, content, mode, "torchvision.io")) is None:
        return NotImplemented
    if mode == "RGB" and image.shape[2] != 3:
        image = image[..., :3].copy() if image.shape[2] == 4 else image.repeat(3, axis=2)
    return torch.from_numpy(image).permute(2, 0, 1)


def _decode(fetch: Fetch, content: bytes, mode: str | None, reader: str) -> Array | None:
    """Return a file's channels as HWC, or None if it is damaged, unusual, turned by EXIF, or wanted as another grey."""
    image = None
    if mode and content.startswith(_JPEG):
        file = JpegFile(content, fetch.index, read_exif=True)
        if file.is_supported and (mode != "grey" or file.channels == 1):
            image = replay.decode_whole(file)
    elif mode and content[24:26] in _PLAIN_PNGS[: 1 if mode == "grey" else None]:
        samples = None if b"tRNS" in content[: content.find(b"IDAT")] else decode_png(content)
        image = None if samples is None else samples.reshape(*samples.shape[:2], -1)
    fetch.calls[DECLINED if image is None else RECORDED, f"files read by {reader}"] += 1
    return image


def _make_probe_files() -> list[bytes]:
    kinds = ("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGB"), ("PNG", "L"), ("PNG", "RGBA")
    return [make_probe_file(*kind) for kind in kinds]
