"""Dumps the stacks of every process in a run that hangs. The processes do not survive it."""

import contextlib
import signal
from pathlib import Path

import psutil

from stress.clock import PollingClock

_DUMP_DEADLINE_S = 10


def is_running(process: psutil.Process) -> bool:
    try:
        # A process whose first thread has ended shows as a zombie while the others run on.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def dump_stacks(processes: list[psutil.Process], logs: list[Path]) -> str:
    """Python's stacks come from faulthandler, which writes to one of `logs` on SIGABRT."""
    # The kernel's view comes first: stopping a thread takes it out of its wait.
    views = [kernel_view(process) for process in processes]
    for process in processes:  # all stopped, or the end of one would unblock the next
        with contextlib.suppress(psutil.Error):
            process.suspend()
    # Children first: the kernel hangs up on stopped processes whose group has lost its parent.
    dumps = [view + _abort(process, logs) for process, view in zip(processes[::-1], views[::-1], strict=True)]
    return "\n".join(reversed(dumps))


def kernel_view(process: psutil.Process) -> str:
    lines = [f"--- process {process.pid}"]
    with contextlib.suppress(psutil.Error, OSError):
        lines[0] += f", child of {process.ppid()}: {' '.join(process.cmdline())[:120]}"
        for task in Path(f"/proc/{process.pid}/task").iterdir():
            name, place = ((task / file).read_text().strip() for file in ("comm", "wchan"))
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            lines.append(f"thread {task.name} ({name}): state {state}, in {place}")
    return "\n".join(lines) + "\n"


def _blocks_abort(process: psutil.Process) -> bool:
    """In every thread, as the processes of `fsprof run` do."""
    try:
        paths = Path(f"/proc/{process.pid}/task").glob("*/status")
        masks = [int(path.read_text().partition("SigBlk:")[2].split()[0], 16) for path in paths]
    except OSError:
        return False
    return all(mask >> (signal.SIGABRT - 1) & 1 for mask in masks)


def _abort(process: psutil.Process, logs: list[Path]) -> str:
    if _blocks_abort(process):
        return ""
    sizes = [log.stat().st_size for log in logs]
    with contextlib.suppress(psutil.Error):
        process.send_signal(signal.SIGABRT)
        process.resume()
    clock = PollingClock()
    while is_running(process) and clock.now_s < _DUMP_DEADLINE_S:
        clock.pause()
    return b"".join(log.read_bytes()[size:] for log, size in zip(logs, sizes, strict=True)).decode(
        errors="replace"
    )
