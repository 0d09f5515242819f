"""The reader of CPython, for the programs that test it. READER_LIBRARY is reader_driver.c, built."""

import _thread
import contextlib
import ctypes
import os
import sys
import tempfile
import threading
import time
from typing import NamedTuple

library = ctypes.PyDLL(os.environ["READER_LIBRARY"])
library.reader_new.restype = ctypes.c_void_p
library.reader_fault.restype = ctypes.c_char_p
library.driver_read.restype = ctypes.py_object
library.driver_modules.restype = ctypes.py_object
library.reader_setup(None)


class Frame(NamedTuple):
    name: str
    file: str
    line: int
    key: int


class Thread(NamedTuple):
    tid: int
    interpreter: int
    holds_gil: int
    is_torn: int
    cut_at: int
    cut: int
    name: str
    frames: list[Frame]

    @property
    def names(self):
        return [frame.name for frame in self.frames]


def _parse(record):
    numbers, name, *rest = record.split("\x1f")
    frames = [Frame(*rest[at : at + 2], *map(int, rest[at + 2 : at + 4])) for at in range(0, len(rest), 4)]
    return Thread(*map(int, numbers.split()), name, frames)


def _parse_all(data):
    records = data.decode().split("\x1e")[:-1]
    parsed = {record: _parse(record) for record in set(records)}
    return [parsed[record] for record in records]


class Reader:
    def __init__(self, pid=None, keeps_descriptors=False):
        self.pointer = ctypes.c_void_p(library.reader_new(pid or os.getpid()))
        library.reader_enter_thread(self.pointer, keeps_descriptors)

    def threads(self):
        return _parse_all(library.driver_read(self.pointer))

    def own(self):
        """The calling thread, without the frames of this file."""
        (thread,) = [each for each in self.threads() if each.tid == _thread.get_native_id()]
        return thread._replace(frames=thread.frames[:-2])

    def modules(self, tid, now_s, between=lambda: None):
        now_ns = ctypes.c_uint64(int(now_s * 1e9))
        names = library.driver_modules(self.pointer, tid, now_ns, ctypes.PYFUNCTYPE(None)(between))
        return [name.removeprefix("nn.Module: ") for name in names]

    def fault(self):
        return library.reader_fault(self.pointer)


@contextlib.contextmanager
def before_each_copy(action):
    hook = ctypes.c_void_p.in_dll(library, "driver_before_copy")
    callback = ctypes.PYFUNCTYPE(None)(action)
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None


def sample(work, rounds, *, core, pause_us=0, keeps_descriptors=True, with_names=False):
    """Calls `work` again and again while a native thread on that core reads every thread `rounds` times."""
    rounds_left = ctypes.c_int.in_dll(library, "driver_rounds_left")
    with tempfile.NamedTemporaryFile() as file:
        library.driver_start(os.fsencode(file.name), rounds, pause_us, keeps_descriptors, with_names, core)
        while rounds_left.value:
            work()
        library.driver_join()
        return _parse_all(file.read())


def park(name=None, through=lambda call: call()):
    """Starts a thread, and returns it once it stands still in `parked`."""

    def parked():
        never.acquire()

    never = threading.Lock()
    never.acquire()
    thread = threading.Thread(target=through, args=[parked], name=name, daemon=True)
    thread.start()
    while (frame := sys._current_frames()[thread.ident]).f_code is not parked.__code__ or (
        frame.f_lineno == parked.__code__.co_firstlineno
    ):
        time.sleep(0.001)
    return thread
