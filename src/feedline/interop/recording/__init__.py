"""Our kernels beneath users' own code: Pillow's calls are recorded, and only the pixels that are used are made."""
