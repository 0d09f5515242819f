"""A job as a command sees it from outside: its processes, their resources, and a timed capture."""
