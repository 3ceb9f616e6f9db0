"""Getting kernels compiled: cheaply, side by side, and once for a machine."""
