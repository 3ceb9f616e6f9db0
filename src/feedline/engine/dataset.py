"""`Dataset`: a source and the steps mapped over it, immutable and lazy."""

from __future__ import annotations

import copy
import functools
import numbers
import operator
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.batch.context import make_seed
from feedline.core import checks
from feedline.core.errors import DataError, format_list, suggest_name, warn
from feedline.core.spec import Array, ObjectsSpec, Spec, unify_specs
from feedline.engine import targets as attaching
from feedline.engine.arrays import ArraysTable, load_if_lazy
from feedline.engine.classes import ClassNames
from feedline.engine.columns import add_decoding, find_label_column, parse_renames, walk_steps
from feedline.engine.identity import Call
from feedline.engine.mapping import TargetedPipeline, map_steps
from feedline.engine.object_columns import find_stored_classes
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch, Plan
from feedline.engine.rows import (
    filter_rows,
    find_shared_images,
    normalize_indices,
    read_scalars,
    read_strata,
    split_rows,
    to_part_sizes,
)
from feedline.engine.serialize import dump_dataset
from feedline.engine.single_rows import SingleRows
from feedline.engine.source import Options, Source
from feedline.engine.target_checks import bind_steps, refuse_left_behind
from feedline.engine.tiling import cut_objects, cut_tiles
from feedline.engine.wrappers import find_mix_group_step
from feedline.ops.containers import Mappable, as_operations
from feedline.ops.following import AttachedTargets, find_class_pairs, has_mirror, moves_pixels
from feedline.ops.python import GivesColumns, PythonStep
from feedline.ops.step import KeyAllocator, Step, StepId
from feedline.ops.targets import InstanceNumbers, Mask, Objects, Target

Names = str | Sequence[str]


class Dataset:
    """Rows of named columns, and the steps that are mapped over them.

    Get one from a source function, such as `fl.open` or `fl.from_arrays`, and batch it with `fl.Loader`.
    A Dataset is immutable and lazy: each method returns a new one, and steps run when rows are asked for.
    Two are equal if the same calls made them.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        class_names: ClassNames,
        calls: Sequence[Call],
        step_counts: Counter[tuple[str, str]],
        targets: AttachedTargets | None = None,
        image: str = "image",
    ) -> None:
        self._pipeline = pipeline
        self._class_names = class_names
        self._calls = tuple(calls)
        """The source function and every method since. They decide equality, JSON and the keys of caches."""
        self._step_counts = step_counts
        """How many steps of each name each column has had, which keys the next step's draws."""
        self._targets = dict(targets or {})
        self._image_name = image if targets else "image"
        """The name of the column that the targets are attached to, which only `rename` changes."""

    @property
    def columns(self) -> dict[str, Spec]:
        """The dtype, shape and layout of one sample of each column, by name."""
        return dict(self._pipeline.columns)

    @property
    def classes(self) -> list[str] | None:
        """The name of each label. It is None if the names are unknown, or a step has renumbered the labels."""
        return None if self._classes is None else list(self._classes)

    @property
    def category_ids(self) -> list[int] | None:
        """For `fl.coco`, the file's category id of each label. It is -1 where there is none, as for a background."""
        return None if (ids := self._class_names.category_ids) is None else list(ids)

    def __len__(self) -> int:
        return len(self._pipeline)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return one sample as a dict by column name. Random steps draw afresh each time.

        Args:
            index: A row number. A negative one counts from the end.
        """
        if type(index) is not int and (isinstance(index, bool | str | slice) or np.ndim(index)):
            raise TypeError(f"A Dataset is indexed by one row number, not {index!r:.80}. See select and keep")
        row, length = operator.index(index), self._length
        if not -length <= row < length:
            raise IndexError(f"There is no row {row} in a dataset of {length:,}")
        return self._single_rows(row % length)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dataset) and self._calls == other._calls

    def __hash__(self) -> int:
        return hash(self._calls)

    def __repr__(self) -> str:
        columns = []
        for name, spec in self.columns.items():
            kind = f" as {self._targets[name].describe(spec)!r}" if name in self._targets else ""
            columns.append(f"{name}: {spec}{kind}")
        classes = f", {len(self._classes):,} classes" if self._classes else ""
        return f"Dataset({len(self):,} rows{classes}; {', '.join(columns)})"

    def _repr_png_(self) -> bytes | None:
        """Draw some samples for a notebook, each beside what the steps make of it."""
        from feedline.tools.preview import render_notebook_png

        return render_notebook_png(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # This leaves out the cached plan, which cannot be pickled.
        arguments = (
            self._pipeline,
            self._class_names,
            self._calls,
            self._step_counts,
            self._targets,
            self._image_name,
        )
        return Dataset, arguments

    def arrays(self) -> Batch:
        """Compute every row, and return them as one batch. Random steps draw afresh each time."""
        self._check_can_deliver(self.columns)
        plan, rows = Plan(self._pipeline, list(self.columns), Options()), np.arange(len(self))
        return plan.batch(plan.make_context(rows, rows, make_seed()))

    def map(
        self, operations: Mappable, input_columns: Names | None = None, output_columns: Names | None = None
    ) -> Dataset:
        """Apply a step, or a list of steps in order, to each sample.

        A step that moves the pixels of `image` moves its targets too. A function of your own may be tried on
        a row now, to learn the dtype and shape of what it returns.

        Args:
            operations: A transform, a function of one sample, or a list of those.
            input_columns: The column or columns whose values the first step is given, in order. By default
                `image`, or the only column.
            output_columns: A name for each value that the last step returns. By default the inputs are replaced.
                Inputs that are not named here are kept. If the last step is a function that returns a dict, as a
                tokenizer does, its keys name the columns, and this may choose among them.

        Examples:
            >>> import feedline as fl
            >>> from feedline import transforms as T
            >>> fl.open("photos").map([T.RandomResizedCrop(64), T.ToTensor()]).columns["image"]
            Spec(float32 3x64x64 CHW)

        Notes:
            A function gets one argument for each input column, which it may edit in place. A tuple that it returns
            is several outputs. Only lengths may differ from its result on the first row. Parameters named `rng`,
            `epoch` and `index` get a `np.random.Generator` for this sample and step, the epoch and the row number.
            A `fl.DataError` from it says that the sample is bad.

            A result with three axes has its input's layout if the height and width are unchanged. Otherwise it is
            CHW if the last axis is over 4 and the first is 1, 3, or at most half of the others, and else HWC.
            `T.Lambda(function, layout="CHW")` states it.

            `classes` becomes None once a step has changed any label. If it takes decoding images to tell, a few
            rows of each class are tried.
        """
        operations = as_operations(operations, "map")
        if input_columns is None:
            input_columns = self._choose_default_input()
        inputs = self._require_columns("input_columns", input_columns)
        outputs = inputs if output_columns is None else checks.require_names("output_columns", output_columns)

        def add_steps(dict_keys: tuple[str, ...] = ()) -> tuple[KeyAllocator, TargetedPipeline]:
            self._check_can_follow("map", [*inputs, *outputs])
            keys = KeyAllocator(",".join(inputs), self._step_counts.copy())
            *steps, last = bind_steps(operations, keys, inputs, outputs, self._image_targets)
            steps.append(replace(last, keys=dict_keys) if isinstance(last, PythonStep) else last)
            return keys, map_steps(
                TargetedPipeline(self._pipeline, self._add_class_pairs(steps)), steps, inputs, outputs
            )

        try:
            keys, (pipeline, targets) = add_steps()
        except GivesColumns as learned:
            outputs = (
                checks.require_names("the dict's keys", learned.names) if output_columns is None else outputs
            )
            keys, (pipeline, targets) = add_steps(outputs)
        call = Call("map", {"operations": operations, "input_columns": inputs, "output_columns": outputs})
        dataset = self._derive(call, pipeline, keys.counts, replaced=outputs)
        dataset._targets |= targets
        return dataset

    def select(self, indices: Sequence[int] | Array | slice) -> Dataset:
        """Keep some rows, in the order given.

        Args:
            indices: Row numbers, a slice, or a bool for each row. Numbers may repeat, and negative ones count from
                the end.
        """
        rows = normalize_indices(indices, len(self))
        return self._select_rows(Call("select", {"indices": rows}), rows)

    def filter(self, function: Callable[..., object], input_columns: Names | None = None) -> Dataset:
        """Keep the rows for which a function is true. It runs now, and only the columns that it looks at are read.

        Args:
            function: Takes a row as a dict and returns one bool, as in `lambda row: row["label"] < 5`.
            input_columns: The column or columns whose values the function takes as arguments, in place of the row.

        Examples:
            >>> import feedline as fl
            >>> len(fl.open("photos").filter(lambda row: row["label"] < 2))
            16
        """
        if not callable(function):
            raise TypeError(
                f"filter takes a function, not {function!r:.80}. For a bool for each row, use select"
            )
        names = None if input_columns is None else self._require_columns("input_columns", input_columns)
        self._check_can_drop_rows()
        rows = filter_rows(self._pipeline, function, names)
        if len(self) and not len(rows):
            hint = ". Labels are numbers" if self._classes else ""
            warn(f"filter has kept none of the {len(self):,} rows{hint}")
        return self.select(rows)

    def split(
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        stratify: str | None = None,
        groups: str | None = None,
    ) -> tuple[Dataset, ...]:
        """Divide the rows at random into datasets that share none. Each keeps its rows in this dataset's order.

        Args:
            fractions: The size of each part, as fractions that add up to 1 or counts that add up to the length.
            seed: An int from 0 up. The same seed gives the same parts.
            stratify: A column whose proportions every part should have, such as "label". It may hold one value a
                row, a multi-hot vector, a list of labels, or objects, whose `labels` then count.
            groups: A column with one value a row, such as a patient's id, whose equal values stay in one part.
                Sizes and proportions are then as near as whole groups allow. By default, rows that share an image
                file stay together.

        Examples:
            >>> import feedline as fl
            >>> [len(part) for part in fl.open("photos").split([0.75, 0.25], stratify="label")]
            [18, 6]
        """
        sizes, seed = to_part_sizes(fractions, len(self)), checks.require_int("seed", seed)
        parts = self._split_rows(sizes, seed, stratify, groups)
        fractions = np.asarray(fractions).tolist()
        arguments = {"fractions": fractions, "seed": seed, "stratify": stratify, "groups": groups}
        return tuple(
            self._select_rows(Call("split", {**arguments, "part": part}), rows)
            for part, rows in enumerate(parts)
        )

    def folds(
        self, k: int, *, seed: int = 0, stratify: str | None = None, groups: str | None = None
    ) -> list[tuple[Dataset, Dataset]]:
        """Return `k` pairs of a training and a validation set, for cross-validation. Each row is validated once.

        Args:
            k: The number of folds, from 2 to the number of rows.
            seed: An int from 0 up. The same seed gives the same folds.
            stratify: A column whose proportions every fold should have, as for `split`.
            groups: A column whose equal values stay in one fold, as for `split`.
        """
        k, seed = checks.require_int("k", k, least=2), checks.require_int("seed", seed)
        if k > len(self):
            raise ValueError(f"k is {k:,}, but there are only {len(self):,} rows. Give fewer folds")
        sizes = [len(self) // k + (fold < len(self) % k) for fold in range(k)]
        arguments = {"k": k, "seed": seed, "stratify": stratify, "groups": groups}

        def select(fold: int, part: int, rows: Array) -> Dataset:
            return self._select_rows(Call("folds", {**arguments, "fold": fold, "part": part}), rows)

        return [
            (select(fold, 0, np.delete(np.arange(len(self)), held_out)), select(fold, 1, held_out))
            for fold, held_out in enumerate(self._split_rows(sizes, seed, stratify, groups))
        ]

    def tiles(self, size: int | Sequence[int], overlap: int | Sequence[int] = 0) -> Dataset:
        """Make a row of each tile of each image. Targets are cut with it, and only the tile is decoded.

        The tiles cover the image from left to right and then down. The last of a line is moved back to end at the
        edge, so all have one size, unless the image is smaller. Each image's size is read now. The new column `window`
        has the tile's (x1, y1, x2, y2) in its image.

        Args:
            size: The size of a tile: one int for a square, or (height, width), in pixels.
            overlap: How many pixels neighbours share, from 0 to less than `size`: one int, or (vertical, horizontal).
        """
        sides, shared = checks.require_pair("size", size, least=1), checks.require_pair("overlap", overlap)
        if shared[0] >= sides[0] or shared[1] >= sides[1]:
            raise ValueError(f"overlap must be less than size, but they are {overlap} and {size}")
        call = Call("tiles", {"size": sides, "overlap": shared})
        return self._cut_windows(call, lambda before, step_id: cut_tiles(before, sides, shared, step_id))

    def object_crops(self, scale: float = 1.0) -> Dataset:
        """Make a row of each object, with the image cropped to its box. Only the crop is decoded.

        The column of objects then holds that one alone, with its box, keypoints and mask in the crop's pixels. The new
        column `label` has its class, and `window` the crop's (x1, y1, x2, y2) in its image.

        Args:
            scale: The crop's sides as a multiple of the box's, above 0. The crop is cut off at the image's edge.
        """
        if isinstance(scale, bool) or not isinstance(scale, numbers.Real) or not 0 < float(scale) < np.inf:
            raise ValueError(f"scale must be a number above 0, such as 1.25, not {scale!r:.80}")
        call = Call("object_crops", {"scale": float(scale)})
        return self._cut_windows(call, lambda before, step_id: cut_objects(before, float(scale), step_id))

    def concat(self, other: Dataset) -> Dataset:
        """Append the rows of another dataset.

        Args:
            other: A dataset with the same columns, classes and targets. The lengths of its axes may differ, but
                not their number, nor the dtypes and layouts.
        """
        if not isinstance(other, Dataset):
            raise TypeError(f"concat takes a Dataset, not {type(other).__name__}. See fl.from_sequence")
        if self._classes != other._classes:
            raise DataError(
                "The classes differ, so a label would mean two things: "
                f"{format_list(self._classes or ())} against {format_list(other._classes or ())}. "
                "Open the second dataset with classes=first.classes. If the numbers agree, use with_classes"
            )
        if (self._targets, self._image_name) != (other._targets, other._image_name):
            raise DataError(
                f"The targets differ: {self!r} against {other!r}. Declare them alike, or drop them with keep"
            )
        ours, theirs = self.columns, other.columns
        specs = {
            name: spec for name in ours if name in theirs and (spec := unify_specs(ours[name], theirs[name]))
        }
        if len(specs) < max(len(ours), len(theirs)):
            raise DataError(f"The columns differ: {self!r} against {other!r}. Match them with keep or map")
        pipeline = self._pipeline.concat(other._pipeline, specs)
        dataset = self._derive(
            Call("concat", {"other": other}), pipeline, self._step_counts | other._step_counts
        )
        dataset._class_names = self._class_names.after_concat(other._class_names)
        return dataset

    def with_columns(self, /, **arrays: Any) -> Dataset:
        """Add columns, or replace those of the same names.

        Args:
            **arrays: For each column, an array or a list with one value for each row. It is copied.
        """
        if not arrays:
            raise TypeError("with_columns needs at least one column, as in with_columns(fold=folds)")
        self._check_can_follow("with_columns", arrays)
        table = copy.deepcopy(ArraysTable({name: load_if_lazy(rows) for name, rows in arrays.items()}))
        if len(table) != len(self):
            raise ValueError(
                f"There are {len(table):,} values for {format_list(arrays)}, but {len(self):,} rows"
            )
        dataset = self._derive(
            Call("with_columns", table.values), self._pipeline.join(table), replaced=arrays
        )
        for name, attached in self._image_targets.items():
            if name not in arrays:
                if "image" in arrays:
                    if any(map(moves_pixels, walk_steps(self._pipeline, "image"))):
                        raise ValueError(
                            f"{name!r} has moved with the old image. Call with_columns before map"
                        )
                    dataset._pipeline = attaching.recheck_targets(dataset._pipeline, {name: attached})
            elif isinstance(attached.target, InstanceNumbers):
                raise ValueError(f"{name!r} is made from the objects. Drop it with keep first")
            elif isinstance(attached.target, Objects):  # the new ones' format is still to be declared
                del dataset._targets[name]
            else:
                dataset._pipeline, dataset._targets[name] = attaching.attach_target(
                    dataset._pipeline, name, attached.target
                )
        return dataset

    def with_targets(self, /, **targets: Target) -> Dataset:
        """Declare columns as targets of `image`, so that every later step which moves the image moves them too.

        Args:
            **targets: For each column, its kind from `fl.targets`. The column of a `Mask` or `Aligned` may hold
                arrays, files' bytes or paths. `Objects` are a column of dicts, or the columns that their `fields`
                name. A `Matrix` adds a column.

        Notes:
            A target of the wrong size is an error. So is an image that EXIF turns, unless the sizes tell which way
            up its target is. Begin with `T.Decode(apply_exif=False)` if the targets were made from the stored
            pixels, and with `True` if from the upright ones.

            An image that has been moved is not delivered beside an undeclared column that looks like a target:
            pixels of its size, or one named like boxes or landmarks. Declare that column, drop it, or map a step of
            its own over it. An array just like the image's counts only if it has a name such as `target` or
            `clean`. Fractions of the image's size may pass a `Resize`.
        """
        if not targets:
            raise TypeError("with_targets needs a target, as in with_targets(mask=fl.targets.Mask(fill=255))")
        self._check_can_follow("with_targets", self.columns)
        dataset = self._derive(
            Call("with_targets", targets), attaching.name_image_column(self._pipeline, targets)
        )
        has_users_classes = any(call.name == "with_classes" for call in self._calls)
        for name, target in targets.items():
            before = dataset._pipeline
            if attached := self._image_targets.get(name):
                dataset._pipeline, dataset._targets[name] = attaching.redeclare_target(
                    before, attached, target
                )
            else:
                dataset._pipeline, dataset._targets[name] = attaching.attach_target(before, name, target)
            if has_users_classes or not isinstance(target, Objects):
                continue
            if names := find_stored_classes(before, name, target):
                dataset._class_names = ClassNames(names)
        return dataset

    def with_classes(self, classes: Sequence[str]) -> Dataset:
        """Name the classes. No label changes its number.

        Args:
            classes: The name of label 0, of label 1, and so on. A name that the dataset already has must keep
                its label.
        """
        names = checks.require_class_names(classes)
        if (
            find_class_pairs(names) not in ((), self._class_names.find_pairs())
            and self._has_flipped_by_class()
        ):
            raise ValueError(
                "An earlier flip has not swapped these left and right classes. Call with_classes before map"
            )
        calls = *self._calls, Call("with_classes", {"classes": names})
        class_names = self._class_names.with_names(names)
        return Dataset(self._pipeline, class_names, calls, self._step_counts, self._targets, self._image_name)

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> Dataset:
        """Rename columns, as in `rename(image="pixel_values")` or `rename({"img": "image"})`.

        Targets follow steps only while their image is named `image`, so rename that after the last `map`.

        Args:
            names: A dict from old names to new ones.
            **more: The same as keywords, `old="new"`.
        """
        renames = parse_renames(names, more, self.columns)
        targets = [
            replace(attached, name=renames.get(name, name)) for name, attached in self._targets.items()
        ]
        if any(attached.name == "image" for attached in targets):
            raise ValueError("rename: a target cannot be named 'image'. Choose another name")
        return Dataset(
            self._pipeline.rename(renames),
            self._class_names.after_rename(self._pipeline, renames),
            (*self._calls, Call("rename", {"names": renames})),
            self._step_counts,
            {attached.name: attached for attached in targets},
            renames.get(self._image_name, self._image_name),
        )

    def keep(self, columns: Names) -> Dataset:
        """Keep some columns and drop the rest. Work that only the dropped ones need is never done.

        Args:
            columns: The name or names to keep, in the order that samples will have them.
        """
        names = self._require_columns("columns", columns)
        return self._derive(Call("keep", {"columns": names}), self._pipeline.keep(names))

    def cache(self, folder: str | os.PathLike[str] | None = None, *, max_bytes: int | None = None) -> Dataset:
        """Store each row when it is first computed, so that the steps before this run once. They must not be random.

        Args:
            folder: A folder on this machine, in which ranks and later runs share the rows. By default they are
                kept in memory.
            max_bytes: The most to store, in bytes. Rows past that are computed each time. By default half of the
                free disk, or half of the free memory divided among this machine's ranks.

        Notes:
            Rows are stored uncompressed, so cache before `ToTensor`. Nothing is evicted. Rows that are damaged, or
            do not fit the disk, are computed again. Old files in the folder are not removed. A new folder can be
            read by its owner alone, so create it yourself to share it.

            Each new Loader computes the rows again if anything that they were made from has changed. That covers
            the source, the steps, the code of feedline, Pillow and simplejpeg, and the size and times of every file
            that was read. It also covers your functions' code, and every value, module and environment variable
            that they refer to. Checking a million files takes about five seconds.

            A running Loader checks those values again before it stores rows, and at each epoch. After an edit it
            warns, and computes every row from then on. What a step changes by running, such as a count of calls, is
            left out. `cache` computes three rows to learn that.

            A cache cannot see a server's replies, edits to an array on disk, or a file that native code opens by a
            path that is in no column. On Linux a folder is refused after a step that opens files only natively.
            Open them in Python, as in `cv2.imdecode(np.fromfile(path, np.uint8), flags)`. A folder is also refused
            after a step that holds something opaque, such as a generator.
        """
        from feedline.engine.cache import make_cache

        call = Call(
            "cache", {"folder": None if folder is None else os.fspath(folder), "max_bytes": max_bytes}
        )
        return self._derive(call, Pipeline(make_cache(self._pipeline, self._calls, folder, max_bytes)))

    def to_json(self) -> str:
        """Return the text from which `fl.from_json` makes an equal dataset."""
        return dump_dataset(self._calls)

    @property
    def _image_targets(self) -> AttachedTargets:
        """The targets that follow steps on the column `image`. There are none once it has been renamed."""
        return self._targets if self._image_name == "image" else {}

    @property
    def _classes(self) -> tuple[str, ...] | None:
        return self._class_names.names

    @functools.cached_property
    def _length(self) -> int:
        return len(self._pipeline)

    @functools.cached_property
    def _single_rows(self) -> SingleRows:
        self._check_can_deliver(self.columns)
        return SingleRows(self._pipeline)

    def _derive(
        self,
        call: Call,
        pipeline: Pipeline,
        step_counts: Counter[tuple[str, str]] | None = None,
        *,
        replaced: Collection[str] = (),
    ) -> Dataset:
        """Make the dataset that a call returns, with the class names and targets that still hold.

        `replaced` names the columns that have new values in `pipeline`.
        """
        class_names = self._class_names.after_change(self._pipeline, pipeline, replaced)
        kept = pipeline.columns
        targets = {
            name: self._targets[name] for name in self._targets if name in kept and self._image_name in kept
        }
        calls = *self._calls, call
        return Dataset(
            pipeline, class_names, calls, step_counts or self._step_counts, targets, self._image_name
        )

    def _select_rows(self, call: Call, rows: Array) -> Dataset:
        self._check_can_drop_rows()
        return self._derive(call, self._pipeline.select(rows))

    def _cut_windows(self, call: Call, cut: Callable[[TargetedPipeline, StepId], Pipeline]) -> Dataset:
        self._check_can_follow(call.name, self.columns)
        self._check_can_drop_rows()
        keys = KeyAllocator("image", self._step_counts.copy())
        step_id = replace(keys.allocate(call.name, call.name), title=call.name)
        return self._derive(call, cut(TargetedPipeline(self._pipeline, self._targets), step_id), keys.counts)

    def _choose_default_input(self) -> str:
        if "image" not in self.columns and len(self.columns) > 1:
            raise ValueError(
                f"No column is named 'image'. Pass one of {format_list(self.columns)} as input_columns"
            )
        return "image" if "image" in self.columns else next(iter(self.columns))

    def _add_class_pairs(self, steps: Sequence[Step]) -> AttachedTargets:
        """Return the targets, told which classes a flip among these steps swaps.

        If the dataset has a `label` column, the class names belong to that and not to the targets.
        """
        if not (self._image_targets and any(map(has_mirror, steps))) or find_label_column(self.columns):
            return self._image_targets
        pairs = self._class_names.find_pairs()
        return {name: replace(attached, class_pairs=pairs) for name, attached in self._image_targets.items()}

    def _has_flipped_by_class(self) -> bool:
        """Whether a flip has already moved a target whose left and right classes are known by their names."""
        targets = [attached.target for attached in self._image_targets.values()]
        uses_names = any(
            isinstance(target, Objects) or (isinstance(target, Mask) and target.flip_pairs is None)
            for target in targets
        )
        return uses_names and any(map(has_mirror, walk_steps(self._pipeline, "image")))

    def _split_rows(
        self, sizes: Sequence[int], seed: int, stratify: str | None, groups: str | None
    ) -> list[Array]:
        strata = (
            None
            if stratify is None
            else read_strata(self._pipeline, self._require_column("stratify", stratify))
        )
        row_groups = (
            find_shared_images(self._pipeline) if groups is None else self._read_scalars("groups", groups)
        )
        return split_rows(sizes, seed, strata, row_groups)

    def _read_scalars(self, argument: str, name: str) -> Array:
        """Read a whole column of one value a row, with seed 0. `argument` names it in errors."""
        if (spec := self.columns[self._require_column(argument, name)]).shape or isinstance(
            spec, ObjectsSpec
        ):
            raise ValueError(f"{argument} needs one value a row, but {name!r} is {spec}")
        return read_scalars(self._pipeline, name)

    def _require_column(self, argument: str, name: object) -> str:
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a column, not {name!r:.80}. See with_columns")
        return self._require_columns(argument, name)[0]

    def _require_columns(self, argument: str, columns: Names) -> tuple[str, ...]:
        """Check that an argument names columns of this dataset, and return the names as a tuple."""
        names = checks.require_names(argument, columns)
        for name in names:
            if name not in self._pipeline.columns:
                raise ValueError(
                    f"{argument}: there is no column {name!r}. {suggest_name(name, self.columns)}"
                )
        return names

    def _check_can_drop_rows(self) -> None:
        if step := find_mix_group_step(self._pipeline):
            raise ValueError(
                f"{step.id.title} takes partners from all rows, so those that are left out would leak in. "
                "Choose the rows before map"
            )

    def _check_can_deliver(self, names: Collection[str]) -> None:
        """Raise if one of these columns should have moved with the image, but was not declared a target."""
        refuse_left_behind(self._pipeline, self._targets, names)

    def _check_can_follow(self, method: str, changed: Collection[str]) -> None:
        """Raise if a method would change a renamed image or its targets, which no longer follow it."""
        if self._image_name != "image" and not {self._image_name, *self._targets}.isdisjoint(changed):
            raise ValueError(
                f"{method}: the targets {format_list(self._targets)} follow {self._image_name!r} only while "
                "it is named "
                f"'image'. Call rename after {method}"
            )


def make_dataset(
    source: Source,
    *,
    classes: Sequence[str] | None = None,
    category_ids: Sequence[int] | None = None,
    call: tuple[str, Mapping[str, Any]],
    decode: Sequence[str] = (),
    targets: Mapping[str, Target] | None = None,
    attached: AttachedTargets | None = None,
    is_upright: bool = False,
) -> Dataset:
    """Make the Dataset that a source function returns.

    Args:
        source: The rows.
        classes: The name of each label.
        category_ids: COCO's category id of each label.
        call: The source function's name, and the arguments that would open the same dataset again.
        decode: The columns that hold image files, which the dataset gives as pixels.
        targets: The columns to attach to `image`.
        attached: The targets that `source`, a pipeline, has attached already.
        is_upright: The format places objects on the image as EXIF turns it.
    """
    pipeline = source if isinstance(source, Pipeline) else Pipeline(source)
    for name in decode:
        pipeline = add_decoding(pipeline, name)
    all_targets = dict(attached or {})
    for name, target in (targets or {}).items():
        pipeline, all_targets[name] = attaching.attach_target(pipeline, name, target, is_upright=is_upright)
    return Dataset(pipeline, ClassNames(classes, category_ids), [Call(*call)], Counter(), all_targets)
