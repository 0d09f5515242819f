"""Takes the core away from code at the worst moments: just before it reads a clock."""

import sys
import time

STALL_NS = 100_000_000
_CLOCKS = ("now_ns", "time_ns", "clock_gettime_ns")


def with_each_stall(action):
    """Its results, from one run for each reading of a clock that it makes."""
    _, readings = _run(action, None)
    assert readings, "it read no clock"
    return [_run(action, chosen)[0] for chosen in range(readings)]


def _run(action, chosen):
    readings = 0

    def stall(frame, event, function):
        nonlocal readings
        if event == "c_call" and function.__name__ in _CLOCKS:
            if readings == chosen:
                time.sleep(STALL_NS / 1e9)
            readings += 1

    earlier = sys.getprofile()
    sys.setprofile(stall)
    try:
        result = action()
    finally:
        sys.setprofile(earlier)
    return result, readings
