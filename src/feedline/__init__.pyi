# The public names. Type checkers and editors read this file, and so does __init__.py, to import each at first use.

from feedline import collate as collate
from feedline import samplers as samplers
from feedline import targets as targets
from feedline import transforms as transforms
from feedline.batch.context import Draws as Draws
from feedline.core.errors import DataError as DataError
from feedline.core.spec import Spec as Spec
from feedline.engine.dataset import Dataset as Dataset
from feedline.interop.dataset_json import from_json as from_json
from feedline.loader.loader import Loader as Loader
from feedline.ops.containers import keeps_geometry as keeps_geometry
from feedline.ops.python import not_random as not_random
from feedline.sources.classic.cifar import cifar10 as cifar10
from feedline.sources.classic.cifar import cifar100 as cifar100
from feedline.sources.classic.cifar import load_cifar10 as load_cifar10
from feedline.sources.classic.mnist import fashion_mnist as fashion_mnist
from feedline.sources.classic.mnist import mnist as mnist
from feedline.sources.detection.coco import coco as coco
from feedline.sources.detection.voc import voc as voc
from feedline.sources.detection.yolo import yolo as yolo
from feedline.sources.folders.image_folder import image_folder as image_folder
from feedline.sources.folders.pairs import image_pairs as image_pairs
from feedline.sources.folders.pairs import mask_folder as mask_folder
from feedline.sources.folders.table import image_files as image_files
from feedline.sources.memory import from_arrays as from_arrays
from feedline.sources.memory import from_sequence as from_sequence
from feedline.sources.open import open as open
from feedline.sources.shards.huggingface import from_huggingface as from_huggingface
from feedline.sources.shards.mindrecord import mindrecord as mindrecord
from feedline.sources.shards.parquet import parquet as parquet
from feedline.sources.shards.webdataset import webdataset as webdataset
from feedline.sources.tables.source import from_table as from_table
from feedline.tools.stats import stats as stats
from feedline.tools.write_mindrecord import write_mindrecord as write_mindrecord
from feedline.tools.write_shards import write_parquet as write_parquet
from feedline.tools.write_shards import write_webdataset as write_webdataset

__version__: str
