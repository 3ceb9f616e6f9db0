"""From windows of upright pictures to the MCUs, memory and entry points that decoding them takes."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import brief
from feedline.kernels.jpeg_colour import RUN
from feedline.kernels.jpeg_idct import BLOCKS
from feedline.kernels.jpeg_walk import STREAM_SLACK

JOB = np.dtype(
    [
        (field, np.int64)
        for field in (
            *("top", "left", "bottom", "right"),  # the window, as the picture is stored
            *("out", "row_step", "channel_step"),  # where its pixels go
            *("first_row", "last_row", "first_column", "columns"),  # the MCUs that it needs
            "stride",  # of the rows of samples in scratch
            "spacing",  # MCUs from one entry point to the next
            "entry_size",  # a checksum and the points, in bytes
        )
    ]
)
RING = 32  # rows of each component's samples that scratch holds: two rows of MCUs
MARGIN = 64  # bytes before each of those rows; twice as many follow it

_BYTES_PER_POINT = 160  # of scan, so the 8 bytes of a point add 5%


@brief
def plan(
    jobs: Array, views: Array, headers: Array, windows: Array, channels: int
) -> tuple[int, int, int, int, int]:
    """Fill the jobs and views of our own pictures, with addresses that count from the start of the output.

    Returns the bytes needed for output, a stream, samples and new entries, and the most intervals in a scan.
    """
    out = stream = planes = entries = intervals = 0
    for row in range(len(jobs)):
        job, view, header = jobs[row], views[row], headers[row]
        if not header.ours:
            continue
        top, left, height, width = windows[row, 0], windows[row, 1], windows[row, 2], windows[row, 3]
        view.height, view.width, view.top, view.left = height, width, 0, 0
        turn = header.orientation
        if turn > 4:
            top, left, height, width = left, top, width, height
        if (
            min(top, left) < 0
            or min(height, width) < 1
            or top + height > header.height
            or left + width > header.width
        ):
            raise IndexError("a window is empty or outside its picture")
        upside_down, mirrored = turn in (3, 4, 6, 7), turn in (2, 3, 7, 8)
        job.top = header.height - top - height if upside_down else top
        job.left = header.width - left - width if mirrored else left
        job.bottom, job.right = job.top + height, job.left + width

        pitch, colour = -(-width // RUN) * RUN, channels == header.components == 3
        job.out, job.row_step, job.channel_step = out, 3 * pitch if colour else pitch, pitch if colour else 0
        out += height * job.row_step
        view.address = job.out + upside_down * (height - 1) * job.row_step + mirrored * (width - 1)
        down, right = -job.row_step if upside_down else job.row_step, -1 if mirrored else 1
        view.row_step, view.pixel_step = (right, down) if turn > 4 else (down, right)
        view.channel_step = job.channel_step

        # Upsampling reaches one pixel further.
        job.first_row = max(job.top + 1 - header.down, 0) // (8 * header.down)
        job.last_row = min(job.bottom - 2 + header.down, header.height - 1) // (8 * header.down)
        job.first_column = max(job.left + 1 - header.across, 0) // (8 * header.across)
        last_column = min(job.right - 2 + header.across, header.width - 1) // (8 * header.across)
        job.columns = last_column + 1 - job.first_column
        job.stride = -(-job.columns // BLOCKS) * BLOCKS * 8 * header.across + 3 * MARGIN

        size = header.length - header.scan
        job.spacing = -(-header.mcus * _BYTES_PER_POINT // size)
        job.entry_size = 8 + 8 * -(-header.mcus // job.spacing)
        stream, planes = max(stream, size + STREAM_SLACK), max(planes, (3 * RING + 2) * job.stride)
        entries, intervals = entries + job.entry_size, max(intervals, -(-header.mcus // header.interval))
    return out, stream, planes, entries, intervals
