"""What a thread's stack and state say that it is doing, and so whom it may be waiting for."""

from enum import Enum, auto

from forksafe_prof._report import frames
from forksafe_prof._report.stacks import Stack

_POLLS = ("select", "poll")


class Activity(Enum):
    WORK = auto()  # on a core or queueing for one, or waiting for the disk or for native threads
    GIL = auto()
    LOCK = auto()  # perhaps one that another thread holds: locks.py tells
    IDLE = auto()  # until it is given work, or there is room for its output
    WORKERS = auto()  # for their results, or their end
    PEERS = auto()  # in a collective, or at a barrier
    MANAGER = auto()
    PROGRAM = auto()  # one that it ran
    SOCKET = auto()
    SLEEP = auto()


def activity_of(stack: Stack, wait: str) -> Activity:
    """Of the time that the thread is off a core. In a trace with no states, `wait` is `other`."""
    marks = stack.marks
    if wait in ("core", "disk"):
        return Activity.WORK
    if wait == "gil":
        return Activity.GIL
    if marks & frames.COLLECTIVE:
        return Activity.PEERS
    if marks & frames.MANAGER_CALL:
        return Activity.LOCK if marks & frames.MANAGER_LOCK else Activity.MANAGER
    if marks & frames.SUBPROCESS:
        return Activity.PROGRAM
    if marks & (frames.POOL_WAIT | frames.THREAD_JOIN):
        return Activity.WORKERS
    if marks & frames.WAIT_FOR_BATCH and not marks & frames.PRODUCE_BATCH:
        return Activity.WORKERS
    if marks & (frames.TRANSFER | frames.SIGNAL | frames.AWAIT_REQUEST):
        return Activity.IDLE
    if wait == "child":
        return Activity.PROGRAM
    if wait == "other" and not stack.waits and not marks & frames.AWAIT:
        return Activity.WORK
    is_polling = stack.function.short_name in _POLLS and not stack.function.is_own_code()
    if marks & frames.AWAIT and wait == "lock" and stack.own:
        return Activity.WORKERS  # an executor's, if any is busy
    has_work = stack.own or marks & (frames.POOL_WORKER | frames.THREAD_TASK | frames.PRODUCE_BATCH)
    if not has_work or wait == "pipe" or (is_polling and wait != "socket") or _is_serving(stack):
        return Activity.IDLE
    if marks & frames.AWAIT or wait == "socket":
        return Activity.SOCKET
    return Activity.LOCK if wait == "lock" else Activity.SLEEP


def _is_serving(stack: Stack) -> bool:
    """True in a server's own loop, with no handler running."""
    while stack.parent and not stack.function.is_own_code():
        if stack.function.short_name in ("serve_forever", "handle_one_request"):
            return True
        stack = stack.parent
    return False
