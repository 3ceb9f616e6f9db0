"""A loader's running totals, its skipped samples, and the warnings that it has yet to give."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from feedline.core.errors import warn
from feedline.engine.plan import Batch
from feedline.engine.source import Fetch
from feedline.loader.work import Result, Skipped

_THRASHING_FETCHES = 3  # of one file in one epoch. Two are usual where ranks' or lanes' parts meet


class LoaderStats:
    """Gathers what workers report, on the consumer's thread."""

    def __init__(self) -> None:
        self.skipped: dict[int, Skipped] = {}
        self._batches = self._samples = 0
        self._waited = self._gil_seconds = 0.0
        self._stages: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._pending_warnings: list[str] = []
        self._warned: set[str] = set()
        self._pending_skips: deque[int] = deque()
        """How many samples were skipped in each batch that is on its way to the consumer."""
        self._fetches: dict[int, Counter[str]] = {}
        """For the latest epochs, how often each copy of a remote file was made."""

    def start_iterator(self) -> None:
        self._pending_skips.clear()
        self._fetches.clear()

    def record_job(self, result: Result, waited: float) -> None:
        self._waited += waited
        self._counts.update(result.counts)
        for fetch in result.fetches:
            self.record_fetch(fetch)
        for (stage, holds_gil), seconds in result.seconds.items():
            self._stages[stage] += seconds
            self._gil_seconds += seconds * holds_gil
        self._pending_skips += map(len, result.skipped)

    def record_fetch(self, fetch: Fetch) -> None:
        self._counts.update({"shards fetched": 1, "bytes fetched": fetch.size})
        self._fetches.pop(fetch.epoch - 2, None)
        times = self._fetches.setdefault(fetch.epoch, Counter())
        times[fetch.copy] += 1
        if times[fetch.copy] >= _THRASHING_FETCHES and "thrashing" not in self._warned:
            self._warned.add("thrashing")
            self._pending_warnings.append(
                f"This order needs more remote shards at a time than fit in the cache of {fetch.cache_bytes:,} bytes: "
                f"one has been fetched {times[fetch.copy]} times in an epoch. Shuffle with "
                "sampler=fl.samplers.Blocks(), with a window of half as many shards as fit, or on several "
                "machines with Lanes, whose windows together must be as small. Or raise FEEDLINE_REMOTE_CACHE_BYTES."
            )

    def record_batch(self, rows: int) -> None:
        """Count a batch that the consumer receives, which had so many rows before any were skipped, and warn."""
        self._batches += 1
        self._samples += rows - (self._pending_skips.popleft() if self._pending_skips else 0)
        if self._pending_warnings:
            self.flush_warnings()

    def unpack(self, result: Result) -> Iterator[Batch]:
        """Yield a result's batches, queueing their new warnings, and then raise its error if it has one."""
        for message in result.warnings:
            if message not in self._warned:
                self._warned.add(message)
                self._pending_warnings.append(message)
        for skipped in result.skipped:
            for sample in skipped:
                if sample.row not in self.skipped:
                    self.skipped[sample.row] = sample
                    self._pending_warnings.append(f"Skipped {sample.error}")
            yield result.batches.pop(0)
        if result.error:
            raise result.error

    def flush_warnings(self) -> None:
        """Give the queued warnings, at the line that called the loader."""
        while self._pending_warnings:
            warn(self._pending_warnings.pop(0))

    def report(self, uses_threads: bool) -> dict[str, Any]:
        """Return the dict that `Loader.stats` describes."""
        share = self._gil_seconds / (sum(self._stages.values()) or 1)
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
            "advice": advice if uses_threads and share > 0.5 else None,
        }
