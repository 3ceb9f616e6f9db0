"""Files that are not what was expected: failed downloads, and sound files of kinds that are not read."""

import re

from feedline.core.errors import DataError
from feedline.io.mapping import Bytes

_USE_ITS_LIBRARY = "Read it with its own library, and pass the rows to fl.from_sequence"
_DECODE_IT = (
    "List them with fl.image_folder(path, extensions=..., decode=False), and map their library's reader"
)
_CONVERT = "Convert it to PNG or JPEG, or register a Pillow plugin for it"
USE_HEIF_PLUGIN = "Call pillow_heif.register_heif_opener() first, or convert it to PNG or JPEG"
# For each kind: how it starts, its extensions, and the remedy.
_UNSUPPORTED = {
    "a DICOM scan": (rb".{128}DICM", ".dcm .dicom", _DECODE_IT),
    "a NIfTI volume": (rb".{344}n\+1\0", ".nii .nii.gz", _DECODE_IT),
    "a HEIC (HEIF) image": (rb"....ftyp(hei|hev|mif1|msf1)", ".heic .heif", USE_HEIF_PLUGIN),
    "a video": (
        rb"....ftyp(?!avi)|\x1a\x45\xdf\xa3|RIFF....AVI ",
        ".mp4 .mov .avi .mkv .webm",
        "Save its frames as images, as ffmpeg does",
    ),
    "a JPEG XL, OpenEXR or Photoshop image": (rb"\xff\x0a|....JXL |v/1\x01|8BPS", ".jxl .exr .psd", _CONVERT),
    "a PDF or SVG document": (rb"%PDF", ".svg", _CONVERT),
    "a MATLAB file": (rb"MATLAB \d", ".mat", "Load it with SciPy, and pass its arrays to fl.from_arrays"),
    "an HDF5 file": (rb"\x89HDF", ".h5 .hdf5", "Open it with h5py, and pass its arrays to fl.from_arrays"),
    "NumPy's data": (
        rb"\x93NUMPY",
        ".npz",
        'Use np.load and fl.from_arrays, or for an image in each .npy file mode="raw"',
    ),
    "a workbook": (b"", ".xlsx .xls .ods", "Save the sheet as CSV, and see fl.from_table"),
    "a TFRecord, LMDB, RecordIO or FFCV file": (
        b"",
        ".tfrecord .tfrecords .tfrec .mdb .rec .beton",
        _USE_ITS_LIBRARY,
    ),
}


def refuse_failed_download(content: Bytes) -> None:
    """Raise if the file is empty, a server's error page or a Git LFS pointer."""
    start = content[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not len(content):
        raise DataError("it is empty. Download or copy it again")
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        raise DataError("it is an HTML or XML page, probably a server's error message. Download it again")
    if start.startswith(b"version https://git-lfs"):
        raise DataError("it is a Git LFS pointer. Fetch the data with `git lfs pull`")


def describe_unsupported(head: bytes, name: str = "") -> str | None:
    """Say what kind of unsupported file this is and what to do, from its first 512 bytes or its name."""
    by_content = (
        kind for kind, (start, _, _) in _UNSUPPORTED.items() if start and re.match(start, head, re.DOTALL)
    )
    by_name = (
        kind for kind, (_, ends, _) in _UNSUPPORTED.items() if name.lower().endswith(tuple(ends.split()))
    )
    if kind := next(by_content, None) or next(by_name, None):
        return f"{kind}, which feedline does not read. {_UNSUPPORTED[kind][2]}"
    return None
