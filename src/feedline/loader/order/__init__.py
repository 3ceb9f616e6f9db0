"""Which row comes at each position of an epoch."""
