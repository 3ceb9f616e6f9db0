"""Vectors, pointers and blocks of raw memory: what other kernels are written with."""
