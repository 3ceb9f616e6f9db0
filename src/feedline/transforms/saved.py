"""`T.from_json` and `T.from_torchvision`. What they call needs every transform, and so is imported only then."""

from typing import Any

from feedline.steps.step import Operation


def from_json(text: str | bytes, *, allow_plugins: bool = False) -> Operation:
    """The transform that `to_json` saved, or that MindSpore did. A list of them gives a `Compose`.

    Args:
        text: The JSON itself.
        allow_plugins: Let the text name a `Plugin`, and so run the code of a library of its choosing.
    """
    from feedline.serial import transforms

    return transforms.from_json(text, allow_plugins=allow_plugins)


def from_torchvision(transform: Any) -> Operation:
    """Our steps for a transform of torchvision or timm, a model's `weights.transforms()`, or an image processor.

    The result takes what the original takes as a PIL image. Parts that have no equal stay as steps of Python.
    """
    from feedline.switch import standalone

    return standalone.from_torchvision(transform)
