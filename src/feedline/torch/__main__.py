"""`python -m feedline.torch train.py ARGS`."""

from feedline.interop.launch import launch

launch(globals())
