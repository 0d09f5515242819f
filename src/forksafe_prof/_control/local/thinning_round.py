"""The process that runs one round of thinning. thinning.py starts it, and reads its last line."""

import os
import sys
import threading
import time

from forksafe_prof._base.errors import describe
from forksafe_prof._native import core
from forksafe_prof._spool.capture import Capture
from forksafe_prof._thinning import rounds


def _end_with_owner() -> None:
    os.read(0, 1)  # the owner holds the pipe's other end, and writes nothing
    os._exit(1)


def main(spool: str) -> None:
    threading.Thread(target=_end_with_owner, daemon=True).start()
    try:
        capture = Capture(spool)
        rounds.thin(capture, core.now_ns())
        state = rounds.state_of(capture)
        print(time.process_time_ns(), state.period_ns, int(state.has_left_out))
    except FileNotFoundError:  # somebody has deleted files, and the owner's keeper says so
        print(time.process_time_ns(), 0, 0)
    except Exception as error:
        sys.exit(describe(error))


if __name__ == "__main__":
    main(sys.argv[1])
