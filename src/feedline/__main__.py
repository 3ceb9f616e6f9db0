"""`python -m feedline`."""

from feedline.tools.cli import main

main()
