"""Reading MindSpore's JSON: its entries for operations, and its tree of pipeline nodes."""

from collections.abc import Callable
from typing import Any, TypeAlias

from feedline.core.errors import listing, suggestion, warn
from feedline.serial.mindspore.entry import Entry
from feedline.serial.mindspore.operations import OPERATIONS, Calls
from feedline.serial.text import at, expect, fault, member
from feedline.steps.step import Operation
from feedline.transforms.containers import Compose

Node: TypeAlias = dict[str, Any]
ReadStep: TypeAlias = Callable[[object, str], Operation]
"""Makes a step of an entry at a place, be it MindSpore's or ours."""


def is_operation(node: object) -> bool:
    return isinstance(node, dict) and "tensor_op_name" in node


def is_pipeline(node: object) -> bool:
    return isinstance(node, dict) and "op_type" in node


def calls_for(node: Any, place: str, read: ReadStep) -> Calls:
    name = member(str, node, "tensor_op_name", place)
    if name not in OPERATIONS:
        has_no_settings = "tensor_op_params" not in node
        cause = "A function leaves only its name." if has_no_settings else suggestion(name[:80], OPERATIONS)
        raise fault(
            place,
            f"MindSpore's {name!r:.80} cannot carry over. {cause} To use a step of your own, name it with "
            '@T.register and write {"op": name} in its place',
        )
    settings, inside = node.get("tensor_op_params"), f"{place}.tensor_op_params"
    entry = Entry(name, {} if settings is None else expect(dict, settings, inside), "python_module" in node)
    members = expect(list, entry.settings.get("transforms", []), f"{inside}.transforms")
    entry.members = [read(each, f"{inside}.transforms[{n}]") for n, each in enumerate(members)]
    with at(place):
        calls = OPERATIONS[name](entry)
        entry.refuse_the_rest()
    return calls


def nodes(root: Node) -> list[tuple[str, Node, str]]:
    """The kind, content and place of each node, from the source on. The root is the last."""
    found: list[tuple[str, Node, str]] = []
    node, place = root, ""
    while True:
        kind = member(str, node, "op_type", place)
        found.append((kind, node, place))
        children = member(list, node, "children", place)
        if not children:
            return _with_single_samples(found[::-1])
        if len(children) > 1:
            raise fault(
                place, f"MindSpore's {kind} of several datasets cannot carry over. See Dataset.concat"
            )
        node, place = children[0], f"{place}.children[0]"


def mapped(node: Node, place: str, read: ReadStep) -> list[Operation]:
    """The steps of a `Map` node."""
    if node.get("callback"):
        raise fault(place, "the callback of MindSpore's Map cannot carry over")
    entries = member(list, node, "operations", place)
    return [read(entry, f"{place}.operations[{index}]") for index, entry in enumerate(entries)]


def _with_single_samples(found: list[tuple[str, Node, str]]) -> list[tuple[str, Node, str]]:
    batched = False
    for kind, _, place in found:
        if batched and kind not in ("Repeat", "Shuffle", "Project"):
            raise fault(place, f"MindSpore's {kind} after Batch cannot carry over: steps see single samples")
        batched |= kind == "Batch"
    return found


def image_steps(root: Node, read: ReadStep) -> Operation:
    """What a pipeline maps over `image`, or over the only column that it maps."""
    by_columns: dict[str, list[tuple[Node, str]]] = {}
    for kind, node, place in nodes(root):
        if kind == "Map":
            columns = member(list, node, "input_columns", place)
            by_columns.setdefault(",".join(map(str, columns)) or "image", []).append((node, place))
    chosen = next(iter(by_columns)) if len(by_columns) == 1 else "image"
    if chosen not in by_columns:
        raise fault(
            "", f"one transform cannot hold steps for {listing(by_columns)} columns. Use fl.from_json"
        )
    with at(""):
        steps = Compose([step for each in by_columns.pop(chosen) for step in mapped(*each, read)])
    if by_columns:
        warn(
            f"Only the steps for {chosen!r} were read, not those for {listing(by_columns)}. "
            "fl.from_json reads the whole pipeline"
        )
    return steps
