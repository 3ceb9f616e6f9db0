"""Contract cases for the colour jitter of detection recipes."""

from ops.catalogue import Case
from support import noise

from feedline import transforms as T

CASES = [Case(T.RandomHSV(), noise(9, 19, 23, 3)), Case(T.RandomHSV(0.5, 1, 1), noise(9, 1, 19, 23), "CHW")]
