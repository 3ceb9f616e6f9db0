"""`T.from_json`. What reads JSON needs every transform, and so is imported only when it is called."""

from feedline.steps.step import Operation


def from_json(text: str | bytes, *, allow_plugins: bool = False) -> Operation:
    """The transform that `to_json` saved, or that MindSpore did. A list of them gives a `Compose`.

    Args:
        text: The JSON itself.
        allow_plugins: Let the text name a `Plugin`, and so run the code of a library of its choosing.
    """
    from feedline.serial import transforms

    return transforms.from_json(text, allow_plugins=allow_plugins)
