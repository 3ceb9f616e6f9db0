"""A pipeline that MindSpore's `serialize` wrote, as a Dataset."""

import warnings
from collections.abc import Callable
from pathlib import Path

import feedline
from feedline.dataset.dataset import Dataset
from feedline.transforms import mindspore
from feedline.transforms.json_text import at, expect, fault, member
from feedline.transforms.mindspore import Node
from feedline.transforms.serial import Reader


def dataset(given: Dataset | None, root: Node, reader: Reader) -> Dataset:
    """The pipeline over its own source, or over `given`. A warning lists what is left for the Loader."""
    found = mindspore.nodes(root)
    mindspore.refuse_map_after_batch(found)
    (kind, node, place), *later = found
    for_loader: dict[str, object] = {}
    with at(place):
        data = _sampled(_source(kind, node, place), node, place, for_loader) if given is None else given
    left = ["sampler"] * bool(for_loader)
    for kind, node, place in later:
        with at(place):
            match kind:
                case "Map":
                    inputs = member(list, node, "input_columns", place) or list(data.columns)[:1]
                    data = _mapped(
                        data, mindspore.mapped(node, place, reader), inputs, node.get("output_columns")
                    )
                case "Project":
                    data = data.keep(member(list, node, "columns", place))
                case "Batch":
                    if node.get("input_columns") or node.get("pad_info"):
                        raise ValueError(
                            "the per_batch_map or padding of MindSpore's Batch cannot carry over"
                        )
                    for_loader["batch_size"] = member(int, node, "batch_size", place)
                    if node.get("drop_remainder"):
                        for_loader["last"] = "drop"
                case "Shuffle":
                    for_loader["shuffle"] = True
                case "Repeat":
                    pass
                case _:
                    raise ValueError(f"MindSpore's {kind} cannot carry over. Remove that node")
        left += [kind] * (kind not in ("Map", "Project"))
    if left:
        arguments = "".join(f", {name}={value!r}" for name, value in for_loader.items())
        warnings.warn(
            f"A Dataset does not hold MindSpore's {', '.join(left)}. Use fl.Loader(dataset{arguments}), "
            "and iterate over it once an epoch",
            stacklevel=4,
        )
    return data


def _mapped(
    data: Dataset, steps: list[mindspore.Operation], inputs: list[str], outputs: list[str] | None
) -> Dataset:
    """MindSpore drops the inputs that are not also outputs."""
    data = data.map(steps, inputs, outputs or None)
    consumed = set(inputs) - set(outputs or inputs)
    return data.keep([name for name in data.columns if name not in consumed]) if consumed else data


def _source(kind: str, node: Node, place: str) -> Dataset:
    with_splits: dict[str, Callable[[str, str], Dataset]] = {
        "Cifar10Dataset": lambda path, split: feedline.cifar10(path, split),
        "Cifar100Dataset": lambda path, split: feedline.cifar100(path, split),
        "FashionMnistDataset": lambda path, split: feedline.fashion_mnist(path, split),
        "MnistDataset": lambda path, split: feedline.mnist(path, split),
    }
    if kind in with_splits:
        data = with_splits[kind](member(str, node, "dataset_dir", place), node.get("usage") or "all")
        return (
            data.map(feedline.transforms.TypeCast("int64"), "label", "fine_label") if "100" in kind else data
        )
    if kind == "ImageFolderDataset":
        return _image_folder(node, place)
    if kind == "MindDataDataset":
        raise ValueError(
            "MindSpore's MindDataDataset (MindDataset) cannot carry over, because its files were not saved. "
            "Open them with fl.mindrecord(path), and map T.from_json(text) over the column"
        )
    raise ValueError(f"MindSpore's {kind} cannot carry over: feedline has no such source")


def _image_folder(node: Node, place: str) -> Dataset:
    """MindSpore reads only what lies directly in a class's folder and has one of the `extensions`."""
    if node.get("recursive"):
        raise ValueError("MindSpore's ImageFolderDataset with recursive=true cannot carry over")
    numbers = member(dict, node, "class_indexing", place)
    if sorted(numbers.values()) != list(range(len(numbers))):
        raise ValueError("a class_indexing that does not count 0, 1, 2... cannot carry over")
    folder, extensions = member(str, node, "dataset_dir", place), member(list, node, "extensions", place)
    classes = sorted(numbers, key=numbers.__getitem__) or None
    data = feedline.image_folder(folder, classes=classes, decode=member(bool, node, "decode", place))
    paths = [Path(path) for path in data.keep("path").arrays()["path"]]
    top = Path(folder).expanduser().absolute()
    wanted = [
        (top / path).parent.parent == top and (not extensions or path.suffix in extensions) for path in paths
    ]
    return data if all(wanted) else data.select([row for row, keep in enumerate(wanted) if keep])


def _sampled(data: Dataset, source: Node, place: str, for_loader: dict[str, object]) -> Dataset:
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
        for_loader["shuffle"] = True
    if name == "DistributedSampler":
        for ours, theirs in (("seed", "seed"), ("rank", "shard_id"), ("world_size", "num_shards")):
            for_loader[ours] = member(int, sampler, theirs, place)
    return data
