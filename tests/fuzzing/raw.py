"""Damaged arrays, TIFFs and 16-bit PNGs."""

import logging

from support.deep_files import npy, png16, samples, tiff

from feedline.batch.lazy import ByteRanges
from feedline.ops.decoding import infer_raw_decode


def files():
    logging.getLogger("tifffile").disabled = True  # it reports each odd tag
    bands = samples("uint16", 19, 23, 5)
    return [
        npy(bands),
        png16(bands[..., :3].copy()),
        tiff(bands, planarconfig="contig", compression="zlib", tile=(16, 16)),
        tiff(bands.transpose(2, 0, 1), metadata=None),
    ]


def read_file(content):
    step = infer_raw_decode(ByteRanges.from_bytes([content]))
    assert step(content).shape[2] == step.channels
