"""Where a loader's time went."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from feedline.loader.work import Result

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
