"""What `tests/fuzz.py` runs."""

from collections.abc import Callable
from typing import NamedTuple

from fuzzing import damage, datasets, documents, jpeg, labels, plain, png, raw, stores


class Target(NamedTuple):
    """Each function is called in an empty working folder."""

    samples: Callable
    """Gives sound inputs."""
    damage: Callable
    """Spoils a copy of one, given a `random.Random`."""
    read: Callable
    """Reads one as far as it can, and asserts what must hold. It may name the outcome."""


TARGETS = {
    "pickle": Target(datasets.pickles, damage.to_bytes, datasets.read_pickle),
    "cifar": Target(datasets.cifars, damage.to_one_file, datasets.read_folder),
    "archive": Target(datasets.archives, damage.to_one_file, datasets.read_folder),
    "idx": Target(datasets.mnists, damage.to_one_file, datasets.read_folder),
    "labels": Target(labels.files, damage.to_one_file, labels.read),
    "mindrecord": Target(datasets.mindrecords, datasets.damage_mindrecord, datasets.read_mindrecord),
    "mindrecord-db": Target(stores.mindrecord_indexes, stores.damage_db, stores.read_beside_db),
    "tar": Target(datasets.tars, datasets.damage_tar, datasets.read_tar),
    "tar-index": Target(stores.tar_indexes, stores.damage_tar_index, stores.read_tar_index),
    "coco": Target(documents.cocos, documents.damage_json, documents.read_coco),
    "transform-json": Target(documents.transforms, documents.damage_json, documents.read_transform),
    "dataset-json": Target(documents.datasets, damage.to_tree, documents.read_dataset),
    "loader-state": Target(documents.states, documents.damage_state, documents.read_state),
    "cache": Target(stores.caches, damage.to_one_file, stores.read_cache),
    "seek-index": Target(jpeg.indexes, jpeg.damage_index, jpeg.read_index),
    "seek-points": Target(jpeg.indexes, jpeg.forge_points, jpeg.follow_points),
    "jpeg": Target(jpeg.all_files, jpeg.damage_file, jpeg.read_file),
    "png": Target(png.files, png.damage_file, png.read_file),
    "plain": Target(plain.files, damage.to_bytes, plain.read_file),
    "lzw": Target(plain.strips, damage.to_bytes, plain.read_strip),
    "raw": Target(raw.files, damage.to_bytes, raw.read_file),
}
