"""Orders for `Loader(sampler=...)`. Each follows from the seed and the epoch, so it shards and resumes."""

from feedline.loader.lanes import Blocks, Lanes
from feedline.loader.mixture import Mixture
from feedline.loader.samplers import AspectBuckets, ClassBalanced, FromFunction, MPerClass, Repeated, Weighted

__all__ = [
    "AspectBuckets",
    "Blocks",
    "ClassBalanced",
    "FromFunction",
    "Lanes",
    "MPerClass",
    "Mixture",
    "Repeated",
    "Weighted",
]
