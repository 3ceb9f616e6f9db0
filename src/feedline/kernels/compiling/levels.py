"""Generic processors. Kernels that were compiled for one run on any processor with its features."""

import functools

import numba
from llvmlite import binding

# LLVM's names, from the least, each with the features that it adds to the one before.
LEVELS = {
    "generic": "",
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}


@functools.cache
def within_reach() -> list[str]:
    """The levels that this processor has, from the best. None if the user has told Numba what to compile for."""
    if numba.config.CPU_NAME or numba.config.CPU_FEATURES is not None or not numba.config.ENABLE_AVX:
        return []
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = {}
    levels: list[str] = []
    for level, needed in LEVELS.items():
        if not all(map(features.get, needed.split())):
            break
        levels.insert(0, level)
    return levels
