"""Workers' results as batches, and the record of what has arrived."""

import time
from collections.abc import Iterator

from feedline.core.errors import warn
from feedline.loader.stats import Stats
from feedline.loader.work import Result, Skipped
from feedline.plan.program import Batch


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
