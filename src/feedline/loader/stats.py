"""What a loader has given so far: where the time went, and which samples were skipped or doubtful."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from feedline.core.errors import warn
from feedline.loader.work import Result, Skipped
from feedline.plan.program import Batch

_PYTHON = "python"


@dataclass
class Stats:
    batches: int = 0
    samples: int = 0
    waited: float = 0.0
    stages: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, result: Result, waited: float) -> None:
        self.waited += waited
        self.counts.update(result.counts)
        for stage, seconds in result.seconds.items():
            self.stages[stage] += seconds

    def report(self, on_threads: bool) -> dict[str, Any]:
        in_python = sum(seconds for stage, seconds in self.stages.items() if stage.startswith(_PYTHON))
        share = in_python / (sum(self.stages.values()) or 1)
        advice = (
            f"Python steps take {share:.0%} of the time, and threads can run them only one at a time. "
            'Pass executor="processes", or use built-in steps.'
        )
        return {
            "batches": self.batches,
            "samples": self.samples,
            "waited": self.waited,
            "stages": dict(self.stages),
            "counts": dict(self.counts),
            "advice": advice if on_threads and share > 0.5 else None,
        }


class Arrivals:
    def __init__(self) -> None:
        self.stats = Stats()
        self.skipped: dict[int, Skipped] = {}
        self._unannounced: list[str] = []
        self._warned: set[str] = set()

    def batches(self, results: Iterator[Result]) -> Iterator[Batch]:
        while True:
            began = time.perf_counter()
            if (result := next(results, None)) is None:
                return
            self.stats.add(result, time.perf_counter() - began)
            yield from self.unpacked(result)

    def unpacked(self, result: Result) -> Iterator[Batch]:
        self._unannounced += [each for each in dict.fromkeys(result.warnings) if each not in self._warned]
        self._warned.update(result.warnings)
        for skipped in result.skipped:
            for sample in skipped:
                if sample.row not in self.skipped:
                    self.skipped[sample.row] = sample
                    self._unannounced.append(f"Skipped {sample.error}")
            yield result.batches.pop(0)
        if result.error:
            raise result.error

    def count(self, batch: Batch) -> None:
        self.stats.batches += 1
        self.stats.samples += len(next(iter(batch.values())))

    def announce(self) -> None:
        """Warn of newly skipped or doubtful samples, at the line that called the Loader."""
        while self._unannounced:
            warn(self._unannounced.pop(0))
