"""What releases have promised: each seed's draws, and the public names, signatures and flags.

`python tests/pins.py` records what is new in `stored/`. It never changes a draw that is pinned, nor a
signature in a way that would break a program.
"""

import enum
import functools
import hashlib
import inspect
import json
from collections import Counter

import numpy as np
import typer
from ops.catalogue import ON_OBJECTS, all_cases, columns_of, rows_of
from support import ROOT, joined, noise
from support.painted import samples, scenes

import feedline as fl
from feedline import transforms as T
from feedline.tools.cli import app

DRAWS, SURFACE = ROOT / "tests/stored/draws.json", ROOT / "tests/stored/surface.json"
_SPECIAL_METHODS = ("__call__", "__getitem__", "__iter__", "__len__")


def digest(columns):
    """A hash of all but floats, whose last bits vary by CPU, and a weighted sum of those."""
    exact, floats = hashlib.sha256(), [np.zeros(1)]
    for value in (np.asarray(row) for rows in columns.values() for row in rows):
        exact.update(f"{value.dtype} {value.shape}".encode())
        if value.dtype.kind == "f":
            floats.append(value.ravel())
        else:
            exact.update(value.tobytes())
    floats = np.concatenate(floats)
    return [exact.hexdigest()[:16], round(float(floats @ np.cos(np.arange(len(floats)) ** 2.0)), 4)]


def _shuffled(dataset, epoch=0, **options):
    loader = fl.Loader(dataset, 5, shuffle=True, seed=7, workers=0, **options)
    loader.set_epoch(epoch)
    return joined(loader)


def _noisy(*values, rng):
    return tuple(value + rng.integers(0, 1000) for value in values)


def _noisy_batch(batch, rng):
    return {"label": rng.integers(0, 1000, len(batch["label"]))}


def _by_batch(dataset, **options):
    batches = list(fl.Loader(dataset, 3, shuffle=True, seed=7, workers=0, **options))
    return {name: [batch[name] for batch in batches] for name in ("image", "label")}


def _scenarios():
    """What decides a draw besides the step: its column, its place, the epoch and the rows."""
    rows = fl.from_arrays(
        {"image": noise(23, 9, 11, 3), "other": noise(23, 9, 11, 3), "label": np.arange(23)}
    )
    crop, flip, labels = T.RandomCrop(6), T.RandomHorizontalFlip(), rows.keep("label")
    classes = labels.with_columns(kind=np.arange(23) % 3)
    nested = T.RandomChoice([T.RandomApply([flip, T.Cutout(3)]), T.RandomOrder([flip, T.Cutout(2)])])
    mixing = T.RandomChoice([T.MixUp(num_classes=23), T.CutMix(num_classes=23)])
    datasets = {
        "another column": rows.map(crop, "other"),
        "two columns in turn": rows.map(crop).map(crop, "other"),
        "a renamed output": rows.map(crop, "image", "crop").map(flip, "crop"),
        "a step used twice": rows.map([T.RandomCrop(8), flip]).map([crop, flip]),
        "nested containers": rows.map([flip, nested, flip]),
        "views": rows.map(T.Views([[crop, flip], [crop, flip]]), "image", ["first", "second"]),
        "a function's rng": labels.map([_noisy, _noisy]),
        "a function's rng on several columns": classes.map(_noisy, ["label", "kind"]),
        "select and concat": rows.map(flip).select([5, 3, 3]).concat(rows.map([flip, flip])).map(flip),
        "a cache": rows.map(T.CenterCrop(8)).cache().map(crop),
    }
    yield from ((name, functools.partial(_shuffled, dataset)) for name, dataset in datasets.items())
    yield "a later epoch", lambda: _shuffled(rows.map(crop), epoch=3)
    yield "a rank", lambda: _shuffled(rows.map(crop), rank=1, world_size=2, last="pad")
    yield "a choice of batch_ops", lambda: _shuffled(rows, batch_ops=mixing)
    yield "a function's rng in batch_ops", lambda: _shuffled(labels, batch_ops=_noisy_batch)
    sizes = [(8, 4), (6, 6), (5, 5), (4, 8)]
    sized = rows.map(T.BatchChoice([*map(T.RandomResizedCrop, sizes)]))
    buckets = fl.samplers.AspectBuckets(sizes, [(9, 3 + row) for row in range(23)])
    yield "a size for each batch", lambda: _by_batch(sized)
    yield "aspect buckets", lambda: _by_batch(sized, sampler=buckets)
    yield "a direct call", lambda: {"image": [crop(noise(9, 11, 3), seed=seed) for seed in range(5)]}
    grouped = classes.with_columns(group=np.arange(23) ** 2 % 29)
    for stratify in None, "kind":
        parts = grouped.split([0.6, 0.2, 0.2], seed=4, stratify=stratify, groups="group")
        yield (
            f"split by groups, stratify={stratify}",
            lambda parts=parts: {"label": [p.arrays()["label"] for p in parts]},
        )
        parts = classes.split([0.6, 0.3, 0.1], seed=4, stratify=stratify)
        yield (
            f"split, stratify={stratify}",
            lambda parts=parts: {"label": [p.arrays()["label"] for p in parts]},
        )


def _with_objects(op):
    made = samples(scenes(size=(81, 93)).map(op), seed=11)
    fields = {name: [each["objects"][name] for each in made] for name in ("boxes", "labels", "masks")}
    return {"image": [each["image"] for each in made], **fields}


def random_outputs():
    """By name, what makes each output that a seed decides."""
    outputs, seen = dict(_scenarios()), Counter()
    for case in (case for case in all_cases() if case.op.random):
        specs = fl.from_arrays(columns_of(case), layout=case.layout).columns.values()
        seen[name := f"{case.op!r} on {' and '.join(map(str, specs))}"] += 1
        outputs[name + "'" * (seen[name] - 1)] = functools.partial(rows_of, case, seed=11)
    return outputs | {
        f"{op!r} on objects": functools.partial(_with_objects, op) for op in ON_OBJECTS if op.random
    }


def _parameters(function):
    """Each as `name`, `name=default`, `*name` or `**name`, with a dot before one that is keyword-only."""
    marks = {"KEYWORD_ONLY": ".", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(each.kind.name, "")
        + each.name
        + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def _entries(name, value):
    if isinstance(value, enum.EnumType):
        yield from ((f"{name}.{member.name}", [f"={member.value!r}"]) for member in value)
    elif not isinstance(value, type):
        yield name, _parameters(value) if callable(value) else []
    elif issubclass(value, Exception):
        yield name, []
    else:
        yield name, [] if value is fl.Dataset else _parameters(value)
        for member in dir(value):
            is_offered = not member.startswith("_") or member in _SPECIAL_METHODS
            if is_offered and member not in getattr(value, "__dataclass_fields__", ()):
                found = getattr(value, member)
                yield f"{name}.{member}", _parameters(found) if inspect.isfunction(found) else []


def surface():
    """Each public name and command, with its parameters."""
    found = {}
    modules = {"fl": dir(fl), "fl.transforms": T.__all__, "fl.samplers": fl.samplers.__all__}
    modules |= {"fl.collate": fl.collate.__all__, "fl.targets": fl.targets.__all__}
    for prefix, names in modules.items():
        module = functools.reduce(getattr, prefix.split(".")[1:], fl)
        for name in names:
            found.update(_entries(f"{prefix}.{name}", getattr(module, name)))
    # What all transforms inherit is listed once.
    for name in [name for name in found if name.startswith("fl.transforms.") and name.count(".") == 3]:
        inherited = f"fl.transforms.Transform.{name.rpartition('.')[2]}"
        if name != inherited and inherited in found:
            del found[name]
    group = typer.main.get_command(app)
    for name, command in [("", group), *group.commands.items()]:
        found[f"feedline {name}".strip()] = [
            "." * flag.startswith("-") + flag + ("" if each.required else f"={each.default}")
            for each in command.params
            for flag in each.opts + each.secondary_opts
        ]
    return found


def keeps_working(old, new):
    """Whether every call that suited the old parameters means the same with the new ones."""
    new = [name if (name := each.partition("=")[0]) in old else each for each in new]  # it gained a default
    old_places, new_places = ([each for each in side if each[0] not in ".*"] for side in (old, new))
    kept = all(each in new or each.lstrip(".") in new for each in old)
    optional = all("=" in each or each[0] == "*" for each in new if each not in old)
    return kept and optional and new_places[: len(old_places)] == old_places


def pinned(path):
    return json.loads(path.read_text()) if path.exists() else {}


def _save(path, entries):
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(entries.items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    draws, names = pinned(DRAWS), pinned(SURFACE)
    _save(
        DRAWS, draws | {name: digest(make()) for name, make in random_outputs().items() if name not in draws}
    )
    grown = {name: new for name, new in surface().items() if keeps_working(names.get(name, new), new)}
    _save(SURFACE, names | grown)
