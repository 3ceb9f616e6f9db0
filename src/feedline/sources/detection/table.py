"""Image files, and the objects in them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.column import Values
from feedline.core.spec import Array, Spec
from feedline.sources.folders.table import ImageTable, Names


class AnnotatedTable(ImageTable):
    """`objects` are as the files have them, as corners: fitting clips them, and removes the empty ones.

    `others` are further columns of numbers.
    """

    files: Names | None = None
    """Each row's own file of annotations, for messages."""
    repeats: Mapping[int, Sequence[tuple[int, str]]] = {}
    """By row, for each repeat that the source left out: the place of its object in the row, and where it was."""

    def __init__(
        self,
        title: str,
        folder: str,
        prefix: str,
        names: Names,
        objects: Annotations,
        others: Mapping[str, Array] | None = None,
    ) -> None:
        super().__init__(title, folder, prefix, names, None)
        self.objects, self._others = objects, dict(others or {})
        specs = {name: Spec(values.dtype, values.shape[1:]) for name, values in self._others.items()}
        self.columns = {"image": Spec(bytes), "objects": objects.spec, **specs, "path": Spec(str)}

    def read(self, name: str, indices: Array) -> Values:
        if name == "objects":
            objects = self.objects.take(indices)
            return replace(objects, paths=self.files.take(indices, "")) if self.files else objects
        return self._others[name][indices] if name in self._others else super().read(name, indices)

    def identity(self) -> str:
        objects, digest = self.objects, hashlib.blake2b(super().identity().encode())
        outlines = vars(objects.outlines).values() if objects.outlines else ()
        for values in (
            objects.starts,
            objects.sizes,
            *objects.fields.values(),
            *outlines,
            *self._others.values(),
        ):
            digest.update(np.ascontiguousarray(values).tobytes())
        return f"annotated files {digest.hexdigest()}"
