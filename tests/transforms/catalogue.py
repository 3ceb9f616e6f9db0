"""What the contract test runs. Each `cases_*.py` beside this file has a list named `CASES`."""

import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Case:
    op: Any
    inputs: Any
    """Several rows of one column (an array, or a list), or a tuple of such columns."""
    layout: str = "HWC"
    across_batch: bool = False
    """It is one of a Loader's `batch_ops`, and the inputs are (images, labels)."""


def all_cases():
    paths = sorted(Path(__file__).parent.glob("cases_*.py"))
    return [case for path in paths for case in runpy.run_path(str(path))["CASES"]]
