"""How a program times its own lines and functions. Every time includes what was called.

    began = start()
    work()
    began = lap(began)  # for the line above, and for the function that holds both

The time of `lap` itself goes to no timed line, as it does in a true profile. The wall clock is read without a
system call, which would give the scheduler a favourite place to let a sampler in.
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType

Work = Callable[[], object]


@dataclass(slots=True)
class _Laps:
    count: int = 0
    line_s: float = 0
    function_s: float = 0  # with the time of `lap`


_clock = time.perf_counter
_deadline = 0.0
_measured_s: list[float] = []
# Each thread has its own entries, so that none needs a lock.
_laps: dict[tuple[int, CodeType, int, object], _Laps] = defaultdict(_Laps)


def start() -> float:
    return _clock()


def lap(began: float, callee: Callable[..., object] | None = None) -> float:
    """`callee` names a function that took all of the line's time, and does not time itself."""
    ended = _clock()
    caller = sys._getframe(1)
    laps = _laps[threading.get_ident(), caller.f_code, caller.f_lineno - 1, callee]
    laps.count += 1
    laps.line_s += ended - began
    resumed = _clock()
    laps.function_s += resumed - began
    return resumed


def measured(work: Work) -> None:
    """Shares are of the time under this function, by the clock and in a profile alike."""
    began = _clock()
    work()
    _measured_s.append(_clock() - began)


def has_time() -> bool:
    return time.perf_counter() < _deadline


def repeat(work: Work) -> None:
    def loop() -> None:
        while has_time():
            work()

    measured(loop)


def _empty_lap_s() -> float:
    """What the way into and out of `lap` adds to a line's time."""
    began = start()
    for _ in range(200):
        began = lap(began)
    _, laps = _laps.popitem()
    return laps.line_s / laps.count


def run(program: Work, seconds: float, on_cpu: bool = False) -> dict[str, float]:
    """The seconds of each `function` and `function:line`, and of `measured`."""
    global _clock, _deadline
    _clock = time.thread_time if on_cpu else time.perf_counter
    empty_lap_s = min(_empty_lap_s() for _ in range(5))
    _deadline = time.perf_counter() + seconds
    program()
    times = defaultdict(float, {measured.__name__: sum(_measured_s)})
    for (_, code, line, callee), laps in _laps.items():
        line_s = laps.line_s - laps.count * empty_lap_s
        times[f"{code.co_name}:{line}"] += line_s
        times[code.co_name] += laps.function_s
        if callee:
            times[callee.__name__] += line_s
    return times
