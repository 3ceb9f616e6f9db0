"""Compiling kernels once for a machine, and in parallel.

`disk_cache` stores the machine code, `catalogue` lists what can be compiled before it is called, and `background`
starts the processes that do so. Only `numba_internals` touches Numba's private API.
"""
