"""Specs, errors and the hash behind all randomness."""
