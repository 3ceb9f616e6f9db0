"""Choosing the delivery for a destination, and loading its framework only then."""

from collections.abc import Sequence

from feedline.core.extras import need
from feedline.interop.delivery import Delivery, Destination
from feedline.plan.pipeline import Pipeline


def delivery_to(destination: Destination, pipeline: Pipeline, names: Sequence[str]) -> Delivery:
    if destination.output == "numpy":
        return Delivery(pipeline, names)
    need(destination.output, extra=destination.output)
    if destination.output == "jax":
        from feedline.interop.jax import JaxDelivery

        return JaxDelivery(pipeline, names, destination)
    from feedline.interop.torch.device import DeviceDelivery
    from feedline.interop.torch.tensors import TorchDelivery

    return (TorchDelivery if destination.device is None else DeviceDelivery)(pipeline, names, destination)
