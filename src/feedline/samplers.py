"""Orders for `Loader(sampler=...)`. Each follows from the seed and the epoch, so it shards and resumes."""

from feedline.loader.order.blocks import Blocks
from feedline.loader.order.buckets import AspectBuckets
from feedline.loader.order.lanes import Lanes
from feedline.loader.order.mixture import Mixture
from feedline.loader.order.samplers import ClassBalanced, Repeated, Weighted

__all__ = ["AspectBuckets", "Blocks", "ClassBalanced", "Lanes", "Mixture", "Repeated", "Weighted"]
