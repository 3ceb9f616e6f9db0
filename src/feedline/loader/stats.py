"""What a loader has given so far: where the time went, and which samples were skipped or doubtful."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from feedline.core.errors import warn
from feedline.engine.plan import Batch
from feedline.engine.source import Fetch
from feedline.loader.worker import Result, Skipped

_FETCHES_THAT_SHOW_THRASHING = 3  # of one file in one epoch. Two are usual where ranks' or lanes' parts meet


class LoaderStats:
    def __init__(self) -> None:
        self.skipped: dict[int, Skipped] = {}
        self._batches = self._samples = 0
        self._waited = self._holding_gil = 0.0
        self._stages: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._unannounced: list[str] = []
        self._missing: deque[int] = deque()
        """How many samples were skipped in each batch that is on its way."""
        self._warned: set[str] = set()
        self._fetches: dict[int, Counter[str]] = {}
        """For the latest epochs, how often each copy of a remote file was made."""

    def batches(self, results: Iterator[Result]) -> Iterator[Batch]:
        self._missing.clear()
        self._fetches.clear()
        while True:
            began = time.perf_counter()
            if (result := next(results, None)) is None:
                return
            self._waited += time.perf_counter() - began
            self._counts.update(result.counts)
            for fetch in result.fetches:
                self._count_fetch(fetch)
            for (stage, holds_gil), seconds in result.seconds.items():
                self._stages[stage] += seconds
                self._holding_gil += seconds * holds_gil
            self._missing += map(len, result.skipped)
            yield from self.unpacked(result)

    def unpacked(self, result: Result) -> Iterator[Batch]:
        for name, flaw in result.flaws:
            if (message := f"{name}: {flaw}") not in self._warned:
                self._warned.add(message)
                self._unannounced.append(message)
        for skipped in result.skipped:
            for sample in skipped:
                if sample.row not in self.skipped:
                    self.skipped[sample.row] = sample
                    self._unannounced.append(f"Skipped {sample.error}")
            yield result.batches.pop(0)
        if result.error:
            raise result.error

    def _count_fetch(self, fetch: Fetch) -> None:
        self._counts.update({"shards fetched": 1, "bytes fetched": fetch.size})
        self._fetches.pop(fetch.epoch - 2, None)
        times = self._fetches.setdefault(fetch.epoch, Counter())
        times[fetch.copy] += 1
        if times[fetch.copy] >= _FETCHES_THAT_SHOW_THRASHING and "thrashing" not in self._warned:
            self._warned.add("thrashing")
            self._unannounced.append(
                f"This order needs more remote shards at a time than fit in the cache of {fetch.room:,} bytes: "
                f"one has been fetched {times[fetch.copy]} times in an epoch. Shuffle with "
                "sampler=fl.samplers.Blocks(), with a window of half as many shards as fit, or on several "
                "machines with Lanes, whose windows together must be as small. Or raise FEEDLINE_REMOTE_CACHE_BYTES."
            )

    def count(self, asked: int) -> None:
        """A batch is delivered, for which so many samples were asked."""
        self._batches += 1
        self._samples += asked - (self._missing.popleft() if self._missing else 0)

    def announce(self) -> None:
        """Warn of newly skipped or doubtful samples, at the line that called the Loader."""
        while self._unannounced:
            warn(self._unannounced.pop(0))

    def report(self, on_threads: bool) -> dict[str, Any]:
        share = self._holding_gil / (sum(self._stages.values()) or 1)
        advice = (
            f"Python steps take {share:.0%} of the time, and threads can run them only one at a time. "
            'Pass executor="processes", or use built-in steps.'
        )
        return {
            "batches": self._batches,
            "samples": self._samples,
            "waited": self._waited,
            "stages": dict(self._stages),
            "counts": dict(self._counts),
            "advice": advice if on_threads and share > 0.5 else None,
        }
