"""Views of images, and resizing and painting them."""

from typing import TYPE_CHECKING

from feedline.core.extras import loading_at_first_use

if TYPE_CHECKING:
    from feedline.kernels.geometry import interleave as interleave
    from feedline.kernels.geometry import paint as paint
    from feedline.kernels.geometry import resample as resample
    from feedline.kernels.geometry import taps as taps
    from feedline.kernels.geometry import views as views
else:
    __getattr__ = loading_at_first_use(__name__)
