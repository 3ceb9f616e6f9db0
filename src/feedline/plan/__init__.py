"""Turns a source and its steps into fused stages, and runs one batch through them."""
