"""A COCO file's images, with their ids and their masks as the file has them."""

import hashlib
from dataclasses import replace

import numpy as np

from feedline import kernels
from feedline.batch.annotations import Annotations
from feedline.batch.column import Values
from feedline.batch.outlines import Outlines, counts_of
from feedline.core.spec import Array, Spec
from feedline.formats.coco.shapes import Masks
from feedline.sources.detection.table import AnnotatedTable
from feedline.sources.folders.sides import Side
from feedline.sources.folders.table import Names


class CocoTable(AnnotatedTable):
    """`objects` have the polygons. Masks that are RLE become outlines only when their rows are read."""

    def __init__(
        self,
        title: str,
        images: Side,
        objects: Annotations,
        ids: Array | Names,
        masks: Masks | None,
        unpaired: dict[str, str],
    ) -> None:
        super().__init__(title, images.folder, images.prefix, images.names, objects)
        self._ids, self._rle = ids, masks if masks and len(masks.counts) else None
        self.unpaired = unpaired
        id_spec = Spec(str if isinstance(ids, Names) else np.int64)
        self.columns = {"image": Spec(bytes), "objects": objects.spec, "image_id": id_spec, "path": Spec(str)}

    def read(self, name: str, indices: Array) -> Values:
        if name == "image_id":
            return self._ids.take(indices, "") if isinstance(self._ids, Names) else self._ids[indices]
        if name == "objects" and self._rle:
            return self._with_rle(indices, self._rle)
        return super().read(name, indices)

    def _with_rle(self, indices: Array, masks: Masks) -> Annotations:
        objects = self.objects.take(indices)
        starts, places = kernels.rows.spread(
            masks.starts, kernels.rows.spread(self.objects.starts, indices)[1]
        )
        if not len(places):
            return objects
        assert objects.outlines is not None
        traced = Outlines.of_counts(masks.counts[places], starts, objects.sizes[objects.owners, 0])
        chosen = np.arange(len(traced)) + len(traced) * (counts_of(starts) > 0)
        return replace(objects, outlines=Outlines.concatenated([objects.outlines, traced]).take(chosen))

    def identity(self) -> str:
        digest = hashlib.blake2b(super().identity().encode())
        digest.update("\0".join(self._ids).encode() if isinstance(self._ids, Names) else self._ids.data)
        for values in (self._rle.counts, self._rle.starts) if self._rle else ():
            digest.update(values.data)
        return f"COCO {digest.hexdigest()}"
