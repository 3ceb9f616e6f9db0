"""Reading a pipeline that MindSpore's `serialize` wrote, as a Dataset."""

from pathlib import Path

from feedline.core.errors import warn
from feedline.engine.dataset import Dataset
from feedline.interop.json import error_at, expect, locate_errors, require_key
from feedline.interop.mindspore_ops import Node, ReadStep, list_nodes, read_map_steps
from feedline.ops.conversion import TypeCast
from feedline.sources.classic.cifar import cifar10, cifar100
from feedline.sources.classic.mnist import fashion_mnist, mnist
from feedline.sources.folders.image_folder import image_folder

_CLASSIC_SOURCES = {
    "Cifar10Dataset": cifar10,
    "Cifar100Dataset": cifar100,
    "FashionMnistDataset": fashion_mnist,
    "MnistDataset": mnist,
}
_LOADER_NODES = ("Batch", "Repeat", "Shuffle")


def read_pipeline(dataset: Dataset | None, root: Node, read_step: ReadStep) -> Dataset:
    """Apply a pipeline to `dataset`, or to its own source if that is None. Warn of what only a Loader can do."""
    (kind, node, location), *later_nodes = list_nodes(root)
    loader_options: dict[str, object] = {}
    if dataset is None:
        with locate_errors(location):
            dataset, loader_options = _apply_sampler(_open_source(kind, node, location), node, location)
    left_for_loader = ["sampler"] if loader_options else []
    for kind, node, location in later_nodes:
        with locate_errors(location):
            if kind in _LOADER_NODES:
                loader_options |= _read_loader_options(kind, node, location)
                left_for_loader.append(kind)
            elif kind in ("Skip", "Take") and left_for_loader:
                raise ValueError(f"MindSpore's {kind} after its {left_for_loader[-1]} cannot carry over")
            else:
                dataset = _apply_node(dataset, kind, node, location, read_step)
    if left_for_loader:
        arguments = "".join(f", {name}={value!r}" for name, value in loader_options.items())
        warn(
            f"A Dataset does not hold MindSpore's {', '.join(left_for_loader)}. Use fl.Loader(dataset{arguments}), "
            "and iterate over it once an epoch"
        )
    return dataset


def _open_source(kind: str, node: Node, location: str) -> Dataset:
    if kind in _CLASSIC_SOURCES:
        folder = require_key(str, node, "dataset_dir", location)
        dataset = _CLASSIC_SOURCES[kind](folder, node.get("usage") or "all")
        if kind == "Cifar100Dataset":  # its steps know `label` by another name
            return dataset.map(TypeCast("int64"), "label", "fine_label")
        return dataset
    if kind == "ImageFolderDataset":
        return _open_image_folder(node, location)
    if kind == "MindDataDataset":
        raise ValueError(
            "MindSpore's MindDataDataset (MindDataset) cannot carry over, because its files were not saved. "
            "Open them with fl.mindrecord(path), and map T.from_json(text) over the column"
        )
    raise ValueError(f"MindSpore's {kind:.80} cannot carry over: feedline has no such source")


def _open_image_folder(node: Node, location: str) -> Dataset:
    """Open only the files that MindSpore would: those directly in a class's folder, with one of the `extensions`."""
    if node.get("recursive"):
        raise ValueError("MindSpore's ImageFolderDataset with recursive=true cannot carry over")
    label_by_class = require_key(dict, node, "class_indexing", location)
    if sorted(label_by_class.values()) != list(range(len(label_by_class))):
        raise ValueError("a class_indexing that does not count 0, 1, 2... cannot carry over")
    folder = require_key(str, node, "dataset_dir", location)
    extensions = require_key(list, node, "extensions", location)
    classes = sorted(label_by_class, key=label_by_class.__getitem__) or None
    dataset = image_folder(folder, classes=classes, decode=require_key(bool, node, "decode", location))
    paths = [Path(path) for path in dataset.keep("path").arrays()["path"]]
    root = Path(folder).expanduser()
    wanted = [path.parent.parent == root and (not extensions or path.suffix in extensions) for path in paths]
    if not any(wanted):
        raise ValueError(
            f"{folder} has no image directly in a class's folder, with the extensions {extensions}"
        )
    return dataset if all(wanted) else dataset.select(wanted)


def _apply_sampler(dataset: Dataset, source: Node, location: str) -> tuple[Dataset, dict[str, object]]:
    """Return the rows that the source's sampler draws from, and the Loader's options that give its order."""
    sampler = require_key(dict, source, "sampler", location)
    location = f"{location}.sampler"
    name = require_key(str, sampler, "sampler_name", location)
    count = require_key(int, sampler, "num_samples", location)
    if name not in ("SequentialSampler", "RandomSampler", "DistributedSampler"):
        raise error_at(location, f"MindSpore's {name} cannot carry over. See fl.samplers and Dataset.select")
    for key in ("replacement", "child_sampler", "num_samples"):
        if sampler.get(key) and (name, key) != ("SequentialSampler", "num_samples"):
            raise error_at(location, f"MindSpore's {name} with {key} cannot carry over. See fl.samplers")
    options: dict[str, object] = {}
    if name == "SequentialSampler":
        start = expect(int, sampler.get("start_index", 0), f"{location}.start_index")
        if start or count:
            dataset = dataset.select(slice(start, start + count if count else None))
    elif name == "RandomSampler" or sampler.get("shuffle_mode", sampler.get("shuffle")):
        options["shuffle"] = True
    if name == "DistributedSampler":
        for option, key in (("seed", "seed"), ("rank", "shard_id"), ("world_size", "num_shards")):
            options[option] = require_key(int, sampler, key, location)
    return dataset, options


def _read_loader_options(kind: str, node: Node, location: str) -> dict[str, object]:
    if kind != "Batch":
        return {"shuffle": True} if kind == "Shuffle" else {}
    for key in ("per_batch_map", "pad_info"):
        if node.get(key):
            raise ValueError(f"the {key} of MindSpore's Batch cannot carry over. Do that in your loop")
    options: dict[str, object] = {"batch_size": require_key(int, node, "batch_size", location)}
    return options | {"last": "drop"} if node.get("drop_remainder") else options


def _apply_node(dataset: Dataset, kind: str, node: Node, location: str, read_step: ReadStep) -> Dataset:
    match kind:
        case "Map":
            inputs = require_key(list, node, "input_columns", location) or list(dataset.columns)[:1]
            outputs = node.get("output_columns") or inputs
            dataset = dataset.map(read_map_steps(node, location, read_step), inputs, outputs)
            # MindSpore drops the inputs that are not also outputs.
            kept = [name for name in dataset.columns if name in outputs or name not in inputs]
            return dataset if len(kept) == len(dataset.columns) else dataset.keep(kept)
        case "Project":
            return dataset.keep(require_key(list, node, "columns", location))
        case "Skip":
            return dataset.select(slice(require_key(int, node, "count", location), None))
        case "Take":
            count = require_key(int, node, "count", location)
            return dataset if count == -1 else dataset.select(slice(count))
    raise ValueError(f"MindSpore's {kind:.80} cannot carry over. Remove that node")
