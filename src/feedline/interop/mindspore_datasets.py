"""A pipeline that MindSpore's `serialize` wrote, as a Dataset."""

from pathlib import Path

from feedline.core.errors import warn
from feedline.engine.dataset import Dataset
from feedline.interop import mindspore_ops
from feedline.interop.json import at, expect, fault, member
from feedline.interop.mindspore_ops import Node
from feedline.interop.transform_json import Parser
from feedline.ops.conversion import TypeCast
from feedline.sources.classic.cifar import cifar10, cifar100
from feedline.sources.classic.mnist import fashion_mnist, mnist
from feedline.sources.folders.image_folder import image_folder

_WITH_SPLITS = {
    "Cifar10Dataset": cifar10,
    "Cifar100Dataset": cifar100,
    "FashionMnistDataset": fashion_mnist,
    "MnistDataset": mnist,
}
_FOR_THE_LOADER = ("Batch", "Repeat", "Shuffle")


def dataset(given: Dataset | None, root: Node, parser: Parser) -> Dataset:
    """The pipeline over its own source, or over `given`. A warning lists what is left for the Loader."""
    (kind, node, place), *later = mindspore_ops.nodes(root)
    options: dict[str, object] = {}
    with at(place):
        data = _sampled(_source(kind, node, place), node, place, options) if given is None else given
    left = ["sampler"] * bool(options)
    for kind, node, place in later:
        with at(place):
            if kind in _FOR_THE_LOADER:
                options |= _loader_options(kind, node, place)
                left.append(kind)
            elif kind in ("Skip", "Take") and left:
                raise ValueError(f"MindSpore's {kind} after its {left[-1]} cannot carry over")
            else:
                data = _step(data, kind, node, place, parser)
    if left:
        arguments = "".join(f", {name}={value!r}" for name, value in options.items())
        warn(
            f"A Dataset does not hold MindSpore's {', '.join(left)}. Use fl.Loader(dataset{arguments}), "
            "and iterate over it once an epoch"
        )
    return data


def _loader_options(kind: str, node: Node, place: str) -> dict[str, object]:
    if kind != "Batch":
        return {"shuffle": True} if kind == "Shuffle" else {}
    for key in ("per_batch_map", "pad_info"):
        if node.get(key):
            raise ValueError(f"the {key} of MindSpore's Batch cannot carry over. Do that in your loop")
    options: dict[str, object] = {"batch_size": member(int, node, "batch_size", place)}
    return options | {"last": "drop"} if node.get("drop_remainder") else options


def _step(data: Dataset, kind: str, node: Node, place: str, parser: Parser) -> Dataset:
    match kind:
        case "Map":
            inputs = member(list, node, "input_columns", place) or list(data.columns)[:1]
            outputs = node.get("output_columns") or inputs
            data = data.map(mindspore_ops.mapped(node, place, parser.step), inputs, outputs)
            kept = [name for name in data.columns if name in outputs or name not in inputs]
            return data if len(kept) == len(data.columns) else data.keep(kept)  # as MindSpore drops them
        case "Project":
            return data.keep(member(list, node, "columns", place))
        case "Skip":
            return data.select(slice(member(int, node, "count", place), None))
        case "Take":
            count = member(int, node, "count", place)
            return data if count == -1 else data.select(slice(count))
    raise ValueError(f"MindSpore's {kind:.80} cannot carry over. Remove that node")


def _source(kind: str, node: Node, place: str) -> Dataset:
    if kind in _WITH_SPLITS:
        data = _WITH_SPLITS[kind](member(str, node, "dataset_dir", place), node.get("usage") or "all")
        if kind == "Cifar100Dataset":  # its steps know `label` by another name
            return data.map(TypeCast("int64"), "label", "fine_label")
        return data
    if kind == "ImageFolderDataset":
        return _image_folder(node, place)
    if kind == "MindDataDataset":
        raise ValueError(
            "MindSpore's MindDataDataset (MindDataset) cannot carry over, because its files were not saved. "
            "Open them with fl.mindrecord(path), and map T.from_json(text) over the column"
        )
    raise ValueError(f"MindSpore's {kind:.80} cannot carry over: feedline has no such source")


def _image_folder(node: Node, place: str) -> Dataset:
    """MindSpore reads only what lies directly in a class's folder and has one of the `extensions`."""
    if node.get("recursive"):
        raise ValueError("MindSpore's ImageFolderDataset with recursive=true cannot carry over")
    numbers = member(dict, node, "class_indexing", place)
    if sorted(numbers.values()) != list(range(len(numbers))):
        raise ValueError("a class_indexing that does not count 0, 1, 2... cannot carry over")
    folder, extensions = member(str, node, "dataset_dir", place), member(list, node, "extensions", place)
    classes = sorted(numbers, key=numbers.__getitem__) or None
    data = image_folder(folder, classes=classes, decode=member(bool, node, "decode", place))
    paths = [Path(path) for path in data.keep("path").arrays()["path"]]
    top = Path(folder).expanduser()
    wanted = [path.parent.parent == top and path.suffix in (extensions or [path.suffix]) for path in paths]
    if not any(wanted):
        raise ValueError(
            f"{folder} has no image directly in a class's folder, with the extensions {extensions}"
        )
    return data if all(wanted) else data.select(wanted)


def _sampled(data: Dataset, source: Node, place: str, options: dict[str, object]) -> Dataset:
    """The rows that the sampler draws from. Their order is the Loader's business."""
    sampler, place = member(dict, source, "sampler", place), f"{place}.sampler"
    name, count = member(str, sampler, "sampler_name", place), member(int, sampler, "num_samples", place)
    if name not in ("SequentialSampler", "RandomSampler", "DistributedSampler"):
        raise fault(place, f"MindSpore's {name} cannot carry over. See fl.samplers and Dataset.select")
    for key in ("replacement", "child_sampler", *["num_samples"] * (name != "SequentialSampler")):
        if sampler.get(key):
            raise fault(place, f"MindSpore's {name} with {key} cannot carry over. See fl.samplers")
    if name == "SequentialSampler":
        start = expect(int, sampler.get("start_index", 0), f"{place}.start_index")
        return data.select(slice(start, start + count if count else None)) if start or count else data
    if name == "RandomSampler" or sampler.get("shuffle_mode", sampler.get("shuffle")):
        options["shuffle"] = True
    if name == "DistributedSampler":
        for ours, theirs in (("seed", "seed"), ("rank", "shard_id"), ("world_size", "num_shards")):
            options[ours] = member(int, sampler, theirs, place)
    return data
