"""Feed damaged input to every parser of ours. Each must read it or give a clear error.

    python tests/fuzz.py --rounds 20000 --seed 1             # all targets
    python tests/fuzz.py tar --seed 1 --first 417 --rounds 1   # one case again

Cases run in a child process, with Numba's bounds checks on and with caps on time and, on Linux, memory.
"""

import argparse
import contextlib
import faulthandler
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict

import psutil
from fuzzing import TARGETS

import feedline as fl

SECONDS_A_CASE, SECONDS_TO_COMPILE = 60, 280
SPARE_MEMORY = 512 << 20  # of address space, so that even an allocation that is never touched counts
LONGEST_MESSAGE = 20_000  # it may quote a long value, but not multiply it
NUMBAS_COMPLAINT = "IndexError: index is out of bounds"  # which a caller may have wrapped in a DataError


def fuzz(targets, rounds, seed=0, first=0):
    """Each target's count of each outcome, and a report of what failed."""
    command = [sys.executable, __file__, *targets, f"--rounds={rounds}", f"--seed={seed}", f"--first={first}"]
    settings = {"NUMBA_BOUNDSCHECK": "1", "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run([*command, "--child"], capture_output=True, text=True, env=os.environ | settings)
    outcomes, lines = defaultdict(Counter), done.stdout.splitlines()
    for line in lines:
        target, _, outcome = line.split("\t")
        outcomes[target][outcome or "DIED"] += 1
    death = f"Exit status {done.returncode} at {lines[-1:]}, seed {seed}\n" if done.returncode else ""
    return outcomes, re.sub("feedline: compiling kernels.*\n", "", done.stderr) + death


def run_cases(targets, numbers, seed):
    faulthandler.enable()
    require_bounds_checks()
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", UserWarning)
    for name in targets:
        target = TARGETS[name]
        with fresh_folder(SECONDS_TO_COMPILE):
            samples = target.samples()
        for sample in samples:  # a target that refused everything would test nothing
            with fresh_folder(SECONDS_TO_COMPILE):
                target.read(sample)
        with memory_capped():
            for number in numbers:
                print(name, number, "", sep="\t", end="", flush=True)
                chance = random.Random(f"{seed} {name} {number}")
                try:
                    with fresh_folder(SECONDS_A_CASE):
                        print(outcome_of(target.read, target.damage(chance.choice(samples), chance)))
                except Exception:
                    print("FAILED")
                    print(f"{name} --seed {seed} --first {number}\n{traceback.format_exc()}", file=sys.stderr)


def outcome_of(read, damaged):
    try:
        return read(damaged) or "read"
    except (fl.DataError, FileNotFoundError) as error:
        if len(str(error)) > LONGEST_MESSAGE or NUMBAS_COMPLAINT in traceback.format_exc():
            raise
        return "refused"


def require_bounds_checks():
    import numba
    import numpy as np

    from feedline.kernels.checked import read_bits

    with contextlib.suppress(IndexError):
        numba.njit(lambda array: read_bits(array, 8))(np.zeros(8, np.uint8))
        sys.exit("Numba's bounds checks are off")


@contextlib.contextmanager
def fresh_folder(seconds):
    """To work in. When the time is up the process ends, even from inside a kernel."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
        os.environ["FEEDLINE_CACHE"] = os.path.join(folder, ".cache")
        yield


@contextlib.contextmanager
def memory_capped():
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + SPARE_MEMORY, hard))
    yield
    process.rlimit(psutil.RLIMIT_AS, (soft, hard))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=[*TARGETS], help=", ".join(TARGETS))
    parser.add_argument("--rounds", type=int, default=5000, help="cases for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        return run_cases(given.targets, range(given.first, given.first + given.rounds), given.seed)
    outcomes, failures = fuzz(given.targets, given.rounds, given.seed, given.first)
    for target, counts in outcomes.items():
        print(f"{target}: {', '.join(f'{count:,} {outcome}' for outcome, count in counts.most_common())}")
    return failures or None


if __name__ == "__main__":
    sys.exit(main())
