"""From windows of upright pictures to the MCUs, memory and entry points that decoding them takes."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import with_gil
from feedline.kernels.jpeg.colour import MARGIN, RING, RUN
from feedline.kernels.jpeg.idct import BLOCKS
from feedline.kernels.jpeg.read import STREAM_SLACK
from feedline.kernels.jpeg.walk import POINT

JOB = np.dtype(
    [
        (field, np.int64)
        for field in (
            *("top", "left", "bottom", "right"),  # the window, as the picture is stored
            *("out", "row_step", "channel_step"),  # where its pixels go
            *("first_row", "last_row", "first_column", "columns"),  # the MCUs that it needs
            "stride",  # of the rows of samples in scratch
            "spacing",  # MCUs from one entry point to the next
            "row_points",  # entry points in a row of MCUs
            "entry_size",  # a checksum and the points, in bytes
            "worth_keeping",  # whether that is small beside the file
        )
    ]
)
CHECKSUM = 8  # bytes

_BYTES_PER_POINT = 120  # of scan, so points add under 7%
_KEY = 16  # bytes that an index spends on finding an entry


@with_gil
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

        size, mcu_rows = header.length - header.scan, header.mcus // header.mcus_across
        job.spacing = -(-header.mcus_across // max(1, size // (mcu_rows * _BYTES_PER_POINT)))
        job.row_points = -(-header.mcus_across // job.spacing)
        job.entry_size = CHECKSUM + POINT * mcu_rows * job.row_points
        job.worth_keeping = 13 * (job.entry_size + _KEY) <= header.length

        # Upsampling reaches one pixel further, and reading starts at an entry point.
        job.first_row = max(job.top + 1 - header.down, 0) // (8 * header.down)
        job.last_row = min(job.bottom - 2 + header.down, header.height - 1) // (8 * header.down)
        job.first_column = max(job.left + 1 - header.across, 0) // (8 * header.across)
        job.first_column -= job.first_column % job.spacing
        last_column = min(job.right - 2 + header.across, header.width - 1) // (8 * header.across)
        job.columns = last_column + 1 - job.first_column
        job.stride = -(-job.columns // BLOCKS) * BLOCKS * 8 * header.across + 3 * MARGIN

        stream, planes = max(stream, size + STREAM_SLACK), max(planes, (3 * RING + 2) * job.stride)
        entries, intervals = entries + job.entry_size, max(intervals, -(-header.mcus // header.interval))
    return out, stream, planes, entries, intervals
