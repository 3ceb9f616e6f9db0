"""Reading files, records and caches."""

from typing import TYPE_CHECKING

from feedline.core.extras import loading_at_first_use

if TYPE_CHECKING:
    from feedline.kernels.storage import cache as cache
    from feedline.kernels.storage import files as files
    from feedline.kernels.storage import hash_table as hash_table
    from feedline.kernels.storage import mindrecord as mindrecord
    from feedline.kernels.storage import tar as tar
    from feedline.kernels.storage import unzip as unzip
else:
    __getattr__ = loading_at_first_use(__name__)
