"""Hand-off to torch, on the CPU or on a device."""
