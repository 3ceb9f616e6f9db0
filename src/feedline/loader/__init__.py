"""Order, sharding, resume and the workers that prepare batches."""
