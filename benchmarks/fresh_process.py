"""Timing one statement in a new process, after its imports. Memory is read from Linux's /proc."""

import subprocess
import sys

_MEASURE = """
import re, sys, time
root = sys.argv[1]
{}
memory = lambda field: int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before, start = memory("VmRSS"), time.perf_counter()
data = {}
print(time.perf_counter() - start, memory("VmHWM") - before)
"""


def measure(setup: str, load: str, root: str) -> tuple[float, float]:
    """Seconds, and peak bytes above what `setup` left. Both pieces of code can use the name `root`."""
    output = subprocess.check_output([sys.executable, "-c", _MEASURE.format(setup, load), root], text=True)
    seconds, peak = map(float, output.split())
    return seconds, peak
