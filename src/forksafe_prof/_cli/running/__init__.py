"""The processes of `fsprof run`. front.py says which there are, and why."""
