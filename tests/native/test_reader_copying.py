"""The reader where copying is restricted, and where what it copies is garbage."""

import os

import pytest

from tests.seccomp import FILTER, KILL_PROCESS, REFUSE


@pytest.mark.parametrize("action", [KILL_PROCESS, REFUSE])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_filter_against_process_vm_readv_changes_nothing(reader_lab, action, when):
    reader_lab.compile_library(FILTER)
    program = """
    import ctypes, os, sys
    def forbid(): assert ctypes.CDLL("./library.so").forbid(ctypes.c_uint(int(sys.argv[1]))) == 0

    if sys.argv[2] == "before": forbid()
    from reader_driver import Reader, park
    reader, descriptors = Reader(), os.listdir("/proc/self/fd")
    park("other")
    if sys.argv[2] == "after": forbid()
    assert [(each.name, each.names[0]) for each in reader.threads()] == [
        ("MainThread", "<module>"), ("other", "Thread._bootstrap")]
    assert os.listdir("/proc/self/fd") == descriptors
    """
    reader_lab.run(program, action, when)


def test_with_a_filter_and_no_descriptor_left_it_says_so_and_recovers(reader_lab):
    reader_lab.compile_library(FILTER)
    program = f"""
    import ctypes, resource
    from reader_driver import Reader
    reader, limits = Reader(), resource.getrlimit(resource.RLIMIT_NOFILE)
    assert ctypes.CDLL("./library.so").forbid(ctypes.c_uint({KILL_PROCESS})) == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    assert reader.threads() == [] and b"no file descriptors left" in reader.fault()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert reader.own().names == ["<module>"] and reader.fault() is None
    """
    reader_lab.run(program)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("keeps_descriptors", [False, True])
def test_it_still_reads_after_setuid(reader_lab, keeps_descriptors):
    program = f"""
    import os
    from reader_driver import Reader
    os.setuid(65534)
    assert Reader(keeps_descriptors={keeps_descriptors}).own().names == ["<module>"]
    """
    reader_lab.run(program)


def test_scrambled_memory_gives_neither_a_crash_nor_a_loop_nor_bad_text(reader_lab):
    """A stopped child has a few of its words changed, for each read. They are found by following pointers."""
    program = """
    import contextlib, ctypes, os, random, signal, sys, threading
    from reader_driver import Reader, library
    ctypes.pythonapi.PyThreadState_Get.restype = ctypes.c_size_t

    def stop(): os.kill(os.getpid(), signal.SIGSTOP)
    def dive(n): return sum(map(dive, [n - 1])) if n % 100 == 1 else dive(n - 1) if n else stop()
    def chain(n): yield from chain(n - 1) if n else [dive(250)]
    stop.__code__ = stop.__code__.replace(co_qualname="\\U0001f600", co_filename="\\u4e2d")
    codes = [function.__code__ for function in (stop, dive, chain)]
    generator = chain(3)
    objects = [generator, threading._active, threading.current_thread(), sys.modules, *codes]
    objects += [part for code in codes for part in (code.co_qualname, code.co_filename, code.co_linetable)]
    roots = [ctypes.pythonapi.PyThreadState_Get()] * 20 + list(map(id, objects))
    if not (child := os.fork()):
        next(generator)
    os.waitpid(child, os.WUNTRACED)
    memory = os.open(f"/proc/{child}/mem", os.O_RDWR)

    def get(address): return int.from_bytes(os.pread(memory, 8, address), sys.byteorder)
    def put(address, value): os.pwrite(memory, (value % 2**64).to_bytes(8, sys.byteorder), address)
    def pick():
        address = random.choice(roots) + 8 * random.randrange(-4, 36)
        with contextlib.suppress(OSError, OverflowError):
            while random.random() < 0.7:
                get(further := (get(address) & ~7) + 8 * random.randrange(12))
                address = further
        return address

    random.seed(1)
    reader, answers = Reader(child), set()
    for turn in range(1500):
        kept = {}
        with contextlib.suppress(OSError):
            for address in {pick() for _ in range(12)}:
                old = get(address)
                nearly = old ^ 1 << random.randrange(40)
                put(address, random.choice([0, -1, nearly, address, address - 8, get(pick())]))
                kept[address] = old
        if turn % 2:  # with nothing cached
            library.reader_free(reader.pointer)
            reader = Reader(child)
        answers.add(library.driver_read(reader.pointer).decode())
        for address, old in kept.items(): put(address, old)
    os.kill(child, signal.SIGKILL)
    tell(len(answers))
    """
    assert int(reader_lab.run(program)) > 50
