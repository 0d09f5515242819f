"""Ctrl-C and the progress label of a capture, for `fsprof trace` and `fsprof agent`."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from forksafe_prof._base.units import format_duration, format_size
from forksafe_prof._control.local.capturing import CaptureProgress, Request
from forksafe_prof._native import core


@contextlib.contextmanager
def interruptions(into: list[int] | None = None) -> Iterator[Callable[[], int]]:
    """Yields a function that counts the signals that have asked this command to end, kept in `into`."""
    received = [] if into is None else into
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, frame: received.append(number)) for n in numbers}
    try:
        yield lambda: len(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def describe(request: Request, progress: CaptureProgress) -> tuple[str, float]:
    capture = progress.capture
    if whole := request.duration_ns:
        done = core.now_ns() - capture.start_ns
        label = f"{format_duration(done)} of {format_duration(whole)}"
    else:
        done, whole = progress.steps, capture.steps
        label = f"{done} of {whole} steps"
    amounts = f"{progress.processes} processes, {format_size(capture.used_bytes())}"
    return f"{label}, {amounts}", done / whole
