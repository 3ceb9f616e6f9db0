"""Steps that move pixels. Each says its moves once, to a `Frame`."""
