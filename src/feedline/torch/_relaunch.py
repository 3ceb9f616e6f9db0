"""What multiprocessing and Lightning run in place of the script, when they start it again in another process."""

from feedline.interop.launch import run_script

run_script(globals())
