"""What goes wrong around fork(), one kind at a time, each in a fresh interpreter."""

from tests.support import shipped

THREADS = ("fsprof-monitor", "fsprof-sampler", "fsprof-config")
# For programs that fork with a second thread alive, which Python rightly warns about.
THREADED = {"PYTHONWARNINGS": "ignore:This process:DeprecationWarning"}
# For those in which a fork has to give up on a thread.
OVERRUNNING = THREADED | shipped("fork")
