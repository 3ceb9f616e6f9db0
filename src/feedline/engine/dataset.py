"""Dataset: a source plus steps, immutable and lazy."""

import copy
import functools
import operator
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.batch.context import fresh_seed
from feedline.core import checks
from feedline.core.errors import DataError, format_list, suggest_name, warn
from feedline.core.spec import Array, Spec, either
from feedline.engine import target_checks
from feedline.engine import targets as tying
from feedline.engine.arrays import ArraysTable, in_memory
from feedline.engine.classes import ClassNames
from feedline.engine.columns import checked_names, label_column, with_decoding
from feedline.engine.identity import Call
from feedline.engine.mapping import Tied, mapped
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch, Plan
from feedline.engine.rows import (
    checked_indices,
    find_shared_images,
    part_sizes,
    passing_rows,
    split_groups,
    split_rows,
)
from feedline.engine.source import Options, Source
from feedline.engine.target_checks import refuse_left_behind
from feedline.engine.targets import stored_classes
from feedline.engine.wrappers import step_with_partners
from feedline.ops.containers import Mappable, listed
from feedline.ops.following import AttachedTargets, find_class_pairs, mirrors, moves_pixels
from feedline.ops.step import KeyAllocator, Step
from feedline.ops.targets import InstanceNumbers, Objects, Target

Names = str | Sequence[str]

_ROWS_AT_ONCE = 1024


class Dataset:
    """Rows of named columns. Get one from a source such as `fl.cifar10`. Each method returns a new one."""

    def __init__(
        self,
        pipeline: Pipeline,
        class_names: ClassNames,
        calls: Sequence[Call],
        step_counts: Counter[tuple[str, str]],
        followers: AttachedTargets | None = None,
        image: str = "image",
    ) -> None:
        self._tied = dict(followers or {})
        self._image = image if followers else "image"
        """What the column that the targets are tied to is called, which only `rename` changes."""
        self._pipeline = pipeline
        self._class_names = class_names
        self._calls = tuple(calls)
        self._step_counts = step_counts

    @property
    def columns(self) -> dict[str, Spec]:
        return dict(self._pipeline.columns)

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, if they are known. A step that renumbers the labels leaves None."""
        return None if self._classes is None else list(self._classes)

    @property
    def category_ids(self) -> list[int] | None:
        """For `fl.coco`, the file's category id of each label. It is -1 where there is none, as for a background."""
        return None if (ids := self._class_names.category_ids) is None else list(ids)

    def __len__(self) -> int:
        return len(self._pipeline)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One sample. Random steps draw afresh each time."""
        if isinstance(index, bool | str | slice) or np.ndim(index):
            raise TypeError(f"A Dataset is indexed by one row number, not {index!r:.80}. See select and keep")
        rows = checked_indices([operator.index(index)], len(self))
        plan = self._plain_program
        batch = plan.batch(plan.make_context(rows, rows, fresh_seed()))
        return {name: values[0] for name, values in batch.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dataset) and self._calls == other._calls

    def __hash__(self) -> int:
        return hash(self._calls)

    def __repr__(self) -> str:
        kinds = {name: f" as {each.describing(self.columns[name])!r}" for name, each in self._tied.items()}
        columns = ", ".join(f"{name}: {spec}{kinds.get(name, '')}" for name, spec in self.columns.items())
        classes = f", {len(self._classes):,} classes" if self._classes else ""
        return f"Dataset({len(self):,} rows{classes}; {columns})"

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows: some samples, each beside what the steps make of it."""
        from feedline.tools.preview import notebook_png

        return notebook_png(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (
            self._pipeline,
            self._class_names,
            self._calls,
            self._step_counts,
            self._tied,
            self._image,
        )

    def arrays(self) -> Batch:
        """Every row, as one batch. Random steps draw afresh each time."""
        self._check_can_deliver(self.columns)
        plan, rows = Plan(self._pipeline, list(self.columns), Options()), np.arange(len(self))
        return plan.batch(plan.make_context(rows, rows, fresh_seed()))

    def map(
        self, operations: Mappable, input_columns: Names | None = None, output_columns: Names | None = None
    ) -> "Dataset":
        """Apply a step, or a list of them in order, to each sample.

        Args:
            operations: Transforms, or functions of one sample.
            input_columns: By default `image`, or the only column.
            output_columns: By default the inputs are replaced. Inputs that are not named here are kept.
        """
        steps = listed(operations, "map")
        inputs = self._known(
            "input_columns", self._default_input() if input_columns is None else input_columns
        )
        outputs = inputs if output_columns is None else checks.names("output_columns", output_columns)
        self._check_can_follow("map", [*inputs, *outputs])
        keys = KeyAllocator(",".join(inputs), self._step_counts.copy())
        bound = target_checks.bound(steps, keys, inputs, outputs, self._followers)
        pipeline, followers = mapped(
            Tied(self._pipeline, self._with_class_pairs(bound)), bound, inputs, outputs
        )
        call = Call("map", {"operations": steps, "input_columns": inputs, "output_columns": outputs})
        dataset = self._then(call, pipeline, keys.counts, replaced=outputs)
        dataset._tied |= followers
        return dataset

    def select(self, indices: Sequence[int] | Array | slice) -> "Dataset":
        """The rows with these numbers, in this order. A slice or a bool for each row will also do."""
        rows = checked_indices(indices, len(self))
        return self._then(Call("select", {"indices": rows}), self._selected(rows))

    def filter(self, function: Callable[..., object], input_columns: Names | None = None) -> "Dataset":
        """The rows of which a function is true. It runs now, and only the columns that it looks at are read.

        Args:
            function: It is given a row as a dict, as in `lambda row: row["label"] < 5`.
            input_columns: Give it the values of these in place of the row.
        """
        if not callable(function):
            raise TypeError(
                f"filter takes a function, not {function!r:.80}. For a bool for each row, use select"
            )
        names = None if input_columns is None else self._known("input_columns", input_columns)
        self._check_no_partners()
        if not len(rows := passing_rows(self._pipeline, function, names)) and len(self):
            warn(
                f"filter has kept none of the {len(self):,} rows"
                + ". Labels are numbers" * bool(self._classes)
            )
        return self.select(rows)

    def split(
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        stratify: str | None = None,
        groups: str | None = None,
    ) -> tuple["Dataset", ...]:
        """Deal the rows at random into parts, each in the dataset's order.

        Args:
            fractions: Shares that add up to 1, or counts that add up to the length.
            seed: The same seed gives the same parts.
            stratify: A column, such as "label", whose proportions every part should have.
            groups: A column, such as a patient's id, whose equal values stay in one part. Sizes and proportions
                are then as near as whole groups allow. By default, rows that share an image file stay together.
        """
        sizes, seed = part_sizes(fractions, len(self)), checks.whole_number("seed", seed)
        strata = None if stratify is None else self._fixed_values("stratify", stratify)
        arguments = {
            "fractions": np.asarray(fractions).tolist(),
            "seed": seed,
            "stratify": stratify,
            "groups": groups,
        }
        together = (
            find_shared_images(self._pipeline) if groups is None else self._fixed_values("groups", groups)
        )
        parts = (
            split_rows(sizes, seed, strata)
            if together is None
            else split_groups(sizes, seed, together, strata)
        )
        return tuple(
            self._then(Call("split", {**arguments, "part": part}), self._selected(rows))
            for part, rows in enumerate(parts)
        )

    def concat(self, other: "Dataset") -> "Dataset":
        """These rows, then those of a dataset with the same columns and classes."""
        if not isinstance(other, Dataset):
            raise TypeError(f"concat takes a Dataset, not {type(other).__name__}. See fl.from_sequence")
        if self._classes != other._classes:
            mine, theirs = (format_list(each._classes or ()) for each in (self, other))
            raise DataError(
                f"The classes differ, so a label would mean two things: {mine} against {theirs}. "
                "Open the second dataset with classes=first.classes. If the numbers agree, use with_classes"
            )
        if (self._tied, self._image) != (other._tied, other._image):
            raise DataError(
                f"The targets differ: {self!r} against {other!r}. Declare them alike, or drop them with keep"
            )
        ours, others = self.columns, other.columns
        both = {name: spec for name in ours if name in others and (spec := either(ours[name], others[name]))}
        if len(both) < max(len(ours), len(others)):
            raise DataError(f"The columns differ: {self!r} against {other!r}. Match them with keep or map")
        pipeline = self._pipeline.concatenated(other._pipeline, both)
        dataset = self._then(
            Call("concat", {"other": other}), pipeline, self._step_counts | other._step_counts
        )
        dataset._class_names = self._class_names.joined(other._class_names)
        return dataset

    def with_columns(self, /, **arrays: Any) -> "Dataset":
        """Add or replace columns, from arrays or lists with a value for each row. They are copied."""
        if not arrays:
            raise TypeError("with_columns needs at least one column, as in with_columns(fold=folds)")
        self._check_can_follow("with_columns", arrays)
        table = copy.deepcopy(ArraysTable({name: in_memory(rows) for name, rows in arrays.items()}))
        if len(table) != len(self):
            raise ValueError(
                f"There are {len(table):,} values for {format_list(arrays)}, but {len(self):,} rows"
            )
        dataset = self._then(
            Call("with_columns", table.values), self._pipeline.joined(table), replaced=arrays
        )
        for name, follower in self._followers.items():
            if "image" in arrays and name not in arrays:
                if any(map(moves_pixels, target_checks.steps_before(self._pipeline, "image"))):
                    raise ValueError(f"{name!r} has moved with the old image. Call with_columns before map")
                dataset._pipeline = tying.refitted(dataset._pipeline, {name: follower})
            elif name in arrays:
                if isinstance(follower.target, InstanceNumbers):
                    raise ValueError(f"{name!r} is made from the objects. Drop it with keep first")
                if isinstance(follower.target, Objects):  # the new ones' format is still to be declared
                    del dataset._tied[name]
                    continue
                dataset._pipeline, dataset._tied[name] = tying.tied(dataset._pipeline, name, follower.target)
        return dataset

    def with_targets(self, /, **targets: Target) -> "Dataset":
        """Tie columns to `image`, so that every step which moves it moves them too. See `fl.targets`.

        A mask or aligned column may hold arrays, files' bytes or paths. Objects are a column of dicts, or the
        columns that their `fields` name.
        """
        if not targets:
            raise TypeError("with_targets needs a target, as in with_targets(mask=fl.targets.Mask(fill=255))")
        self._check_can_follow("with_targets", self.columns)
        dataset = self._then(Call("with_targets", targets), tying.with_image(self._pipeline, targets))
        for name, target in targets.items():
            pipeline, old = dataset._pipeline, self._followers.get(name)
            tie = tying.tied_again(pipeline, old, target) if old else tying.tied(pipeline, name, target)
            dataset._pipeline, dataset._tied[name] = tie
            is_named = any(call.name == "with_classes" for call in self._calls)
            if (
                isinstance(target, Objects)
                and not is_named
                and (names := stored_classes(pipeline, name, target))
            ):
                dataset._class_names = ClassNames(names)
        return dataset

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """The same rows, with this name for each label. No label changes its number."""
        names = checks.class_names(classes)
        if find_class_pairs(names) not in ((), self._class_names.find_pairs()) and any(
            isinstance(follower.target, Objects) or getattr(follower.target, "flip_pairs", ()) is None
            for follower in self._followers.values()
            if any(map(mirrors, target_checks.steps_before(self._pipeline, "image")))
        ):
            raise ValueError(
                "An earlier flip has not swapped these left and right classes. Call with_classes before map"
            )
        calls = *self._calls, Call("with_classes", {"classes": names})
        return Dataset(
            self._pipeline,
            self._class_names.renamed(names),
            calls,
            self._step_counts,
            self._tied,
            self._image,
        )

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> "Dataset":
        """The same columns under new names, as in `rename(image="pixel_values")` or `rename({"img": "image"})`.

        Targets follow steps only while their image is named `image`, so rename that after the last `map`.
        """
        new = checked_names(names, more, self.columns)
        tied = [replace(each, name=new.get(name, name)) for name, each in self._tied.items()]
        if any(each.name == "image" for each in tied):
            raise ValueError("rename: a target cannot be named 'image'. Choose another name")
        return Dataset(
            self._pipeline.renamed(new),
            self._class_names.after_renaming(self._pipeline, new),
            (*self._calls, Call("rename", {"names": new})),
            self._step_counts,
            {each.name: each for each in tied},
            new.get(self._image, self._image),
        )

    def keep(self, columns: Names) -> "Dataset":
        """Only these columns. The others are never computed."""
        names = self._known("columns", columns)
        return self._then(Call("keep", {"columns": names}), self._pipeline.keep(names))

    def cache(
        self, folder: str | os.PathLike[str] | None = None, *, max_bytes: int | None = None
    ) -> "Dataset":
        """Keep each row once it has been computed. Steps before this must not be random.

        Args:
            folder: Where ranks and later runs share the rows. By default they are kept in memory.
            max_bytes: Rows past this are computed each time. By default half of the free memory or disk.
        """
        from feedline.engine.cache import cached

        call = Call(
            "cache", {"folder": None if folder is None else os.fspath(folder), "max_bytes": max_bytes}
        )
        return self._then(call, Pipeline(cached(self._pipeline, self._calls, folder, max_bytes)))

    def to_json(self) -> str:
        """Return the text from which `fl.from_json` makes an equal dataset."""
        from feedline.engine.serialize import dump_dataset

        return dump_dataset(self._calls)

    def _then(
        self,
        call: Call,
        pipeline: Pipeline,
        counts: Counter[tuple[str, str]] | None = None,
        *,
        replaced: Collection[str] = (),
    ) -> "Dataset":
        class_names = self._class_names.after(self._pipeline, pipeline, replaced)
        tied = {name: each for name, each in self._tied.items() if {name, self._image} <= {*pipeline.columns}}
        calls = *self._calls, call
        return Dataset(pipeline, class_names, calls, counts or self._step_counts, tied, self._image)

    def _selected(self, rows: Array) -> Pipeline:
        self._check_no_partners()
        return self._pipeline.selected(rows)

    def _check_no_partners(self) -> None:
        if step := step_with_partners(self._pipeline):
            raise ValueError(
                f"{step.id.title} takes partners from all rows, so those that are left out would leak in. "
                "Choose the rows before map"
            )

    def _with_class_pairs(self, steps: Sequence[Step]) -> AttachedTargets:
        """The targets, told which classes these steps swap. Beside a `label`, the names are of that instead."""
        if not (self._followers and any(map(mirrors, steps))) or label_column(self.columns):
            return self._followers
        pairs = self._class_names.find_pairs()
        return {name: replace(follower, class_pairs=pairs) for name, follower in self._followers.items()}

    def _check_can_deliver(self, names: Collection[str]) -> None:
        refuse_left_behind(self._pipeline, self._tied, names)

    def _check_can_follow(self, method: str, changed: Collection[str]) -> None:
        if self._image != "image" and not {self._image, *self._tied}.isdisjoint(changed):
            raise ValueError(
                f"{method}: the targets {format_list(self._tied)} follow "
                f"{self._image!r} only while it is named 'image'. "
                f"Call rename after {method}"
            )

    @property
    def _followers(self) -> AttachedTargets:
        """The targets of the column `image`."""
        return self._tied if self._image == "image" else {}

    @property
    def _classes(self) -> tuple[str, ...] | None:
        return self._class_names.names

    @functools.cached_property
    def _plain_program(self) -> Plan:
        """For single rows, which are not worth compiling a kernel for."""
        self._check_can_deliver(self.columns)
        return Plan(self._pipeline, list(self.columns), Options(fuse=False))

    def _default_input(self) -> str:
        if "image" not in self.columns and len(self.columns) > 1:
            raise ValueError(
                f"No column is named 'image'. Pass one of {format_list(self.columns)} as input_columns"
            )
        return "image" if "image" in self.columns else next(iter(self.columns))

    def _known(self, argument: str, given: Names) -> tuple[str, ...]:
        names = checks.names(argument, given)
        for name in names:
            if name not in self._pipeline.columns:
                raise ValueError(
                    f"{argument}: there is no column {name!r}. {suggest_name(name, self.columns)}"
                )
        return names

    def _fixed_values(self, argument: str, name: str) -> Array:
        """A column with one value a row, which no draw of this call changes."""
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a column, not {name!r:.80}. See with_columns")
        self._known(argument, name)
        if self.columns[name].shape:
            raise ValueError(f"{argument} needs one value a row, but {name!r} is {self.columns[name]}")
        plan, rows = Plan(self._pipeline, [name], Options()), np.arange(len(self))
        parts = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        return np.concatenate([plan.batch(plan.make_context(part, part, seed=0))[name] for part in parts])


def make_dataset(
    source: Source,
    *,
    classes: Sequence[str] | None = None,
    category_ids: Sequence[int] | None = None,
    call: tuple[str, Mapping[str, Any]],
    decode: Sequence[str] = (),
    targets: Mapping[str, Target] | None = None,
    tied: AttachedTargets | None = None,
    is_upright: bool = False,
) -> Dataset:
    """What a source function returns. `call` is its name and the arguments that would open the same again.

    The columns in `decode` hold image files, which the dataset gives as pixels. `targets` are to be tied, and the
    source is a pipeline that has tied those in `tied`. `is_upright` says that the format places objects on the
    image as EXIF turns it.
    """
    pipeline = source if isinstance(source, Pipeline) else Pipeline(source)
    pipeline = functools.reduce(with_decoding, decode, pipeline)
    followers = dict(tied or {})
    for name, target in (targets or {}).items():
        pipeline, followers[name] = tying.tied(pipeline, name, target, is_upright=is_upright)
    return Dataset(pipeline, ClassNames(classes, category_ids), [Call(*call)], Counter(), followers)
