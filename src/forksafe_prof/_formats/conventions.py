"""What our traces mean by certain values. Writers and readers share these; docs/formats.md describes them."""

from forksafe_prof._spool import collector_states

TRACE_VERSION = 1  # of the top-level `fsprof` object

# Pids and tids from here are made up. The kernel's largest pid is 2**22, so none of them is a real one.
FIRST_MADE_UP_ID = 10_000_000

# Arguments of a slice that the start or the end of the recording cut short.
BEGAN_EARLIER = "fsprof.began_earlier"
UNFINISHED = "fsprof.unfinished"

COLLECTOR_OK = collector_states.OK  # in a process's `collectors`; any other text says what is missing
