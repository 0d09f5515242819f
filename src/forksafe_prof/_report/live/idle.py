"""Which threads are a library's, and only wait for work. One that may be the cause of a hang is not idle.

So this lists what is known to be harmless, and any other thread is shown.
"""

from forksafe_prof._report import frames
from forksafe_prof._report.frames import Function
from forksafe_prof._report.live.places import StackData, functions_of, is_joining

# The innermost frames of waits for work. A pipe's `_recv` is not one: it may be in the middle of a message
# whose sender has died.
_WAITS = (("threading.py", "wait"), ("selectors.py", "select"), ("socket.py", "accept"))
# These wait in C, at a line that shows which of their waits it is.
_TAKERS = (
    ("concurrent/futures/thread.py", "_worker", "work_queue.get("),
    ("multiprocessing/pool.py", "_handle_tasks", "taskqueue.get"),
)
# What starts a thread, and what a wait is made of.
_MACHINERY = (
    "threading.py",
    "queue.py",
    "selectors.py",
    "socket.py",
    "multiprocessing/connection.py",
    "multiprocessing/queues.py",
)
# A thread's loop waits near its top. One that waits deeper down is in the middle of some work.
_DEEPEST_LOOP = 3
_HARMLESS = frames.RECEIVE | frames.SIGNAL | frames.AWAIT_REQUEST | frames.POOL_FEEDER


def mark_idle(worker: StackData) -> None:
    # A thread that waits for work for ever is the very cause, if another waits for it to end.
    may_be_awaited = any(map(is_joining, worker["threads"]))
    for thread in worker["threads"]:
        thread["idle"] = not may_be_awaited and thread["tid"] != worker["pid"] and _is_idle(thread)


def _is_idle(thread: StackData) -> bool:
    if thread["own_at"] is not None or not thread["frames"] or thread["torn"]:
        return False
    if thread["state"] != "sleeping" or thread["holds_gil"]:
        return False
    if any(thread.get(key) for key in ("tasks", "tasks_left_out", "tasks_unread")):
        return False
    functions = functions_of(thread["frames"])
    loop = [function for function in functions if not any(map(function.is_in, _MACHINERY))]
    if len(loop) > _DEEPEST_LOOP or any(map(_is_at_work, functions)):
        return False
    last, line = functions[-1], "".join(source["text"] or "" for source in thread["sources"])
    return (
        any(last.short_name == name and last.is_in(file) for file, name in _WAITS)
        or any(last.name.endswith(name) and last.is_in(file) and text in line for file, name, text in _TAKERS)
        or (loop == [last] and "nanosleep" in thread["wchan"])  # a heartbeat
    )


def _is_at_work(function: Function) -> bool:
    """A queue's feeder is marked as sending even while it waits for something to send."""
    return bool(function.marks() & ~_HARMLESS) and function.short_name != "_feed"
