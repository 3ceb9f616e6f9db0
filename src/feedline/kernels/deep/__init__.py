"""Moving and blurring contiguous NHWC arrays, of any dtype and number of channels.

Numba compiles each of these once for every dtype that it meets.
"""

from typing import TYPE_CHECKING

from feedline.core.extras import loading_at_first_use

if TYPE_CHECKING:
    from feedline.kernels.deep import blur as blur
    from feedline.kernels.deep import gather as gather
    from feedline.kernels.deep import resize as resize
    from feedline.kernels.deep import warp as warp
else:
    __getattr__ = loading_at_first_use(__name__)
