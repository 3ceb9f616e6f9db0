"""Hand-off to torch and JAX. A module that imports either is loaded only when that output is asked for."""
