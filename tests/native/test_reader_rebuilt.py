"""A thread unwinds and builds another stack in the same memory, between any two of the reader's copies."""

import pytest

CALLS = """
def NAME(n): return NAME(n - 1) if n else rest()
"""
CALLS_THROUGH_C = """
def NAME(n): return sum(map(NAME, [n - 1])) if n else rest()
"""
GENERATORS = """
def NAME_chain(n): yield from NAME_chain(n - 1) if n else [rest()]
def NAME(n): list(NAME_chain(n))
"""
PROGRAM = """
    import itertools, queue, sys, threading
    from reader_driver import Reader, before_each_copy

    source, depth = sys.argv[1], int(sys.argv[2])
    for name in "one", "two":
        exec(source.replace("NAME", name))
    orders, arrived = queue.SimpleQueue(), queue.SimpleQueue()

    def rest():
        global order
        arrived.put(None)
        order = orders.get()
        return 0

    def obey():
        rest()
        while True: order[0](order[1])

    def move(*to):
        orders.put(to)
        arrived.get()

    def read():
        (found,) = [each for each in reader.threads() if each.tid == thread.native_id]
        return found

    def functions(found): return {name[:3] for name in found.names} & {"one", "two"}

    thread = threading.Thread(target=obey, daemon=True)
    thread.start()
    arrived.get()
    reader = Reader()
    for function in two, one:
        move(function, depth)
        found = read()
        assert not found.is_torn and functions(found) == {function.__name__}

    # From a shallow stack, the reader's first look also finds the top in the wrong place.
    for moves in [(one, depth), (two, depth)], [(one, 0), (one, depth), (two, depth)]:
        for first in itertools.count():
            move(*moves[0])
            read()
            plan = [None] * first + moves[1:]
            with before_each_copy(lambda: plan and (to := plan.pop(0)) and move(*to)):
                found = read()
            assert found.is_torn or len(functions(found)) == 1, (first, found.names)
            if plan: break
        assert first > 5
"""


@pytest.mark.parametrize(
    ("source", "depth"),
    [(CALLS, 60), (CALLS, 200), (CALLS, 600), (CALLS_THROUGH_C, 200), (GENERATORS, 30)],
    ids=["one chunk", "two chunks", "many chunks", "through C", "generators"],
)
def test_two_stacks_are_never_shown_as_one_unless_it_is_marked_as_torn(reader_lab, source, depth):
    reader_lab.run(PROGRAM, source, depth)


def test_a_thread_that_stands_still_while_it_frees_a_chunks_last_frame_is_not_torn(reader_lab):
    program = """
    import queue, threading, weakref
    from reader_driver import Reader
    orders, arrived, reader = queue.SimpleQueue(), queue.SimpleQueue(), Reader()

    def dive(n):
        global callbacks
        if n: return dive(n - 1)
        local = set()
        callbacks = weakref.ref(local, orders.get), weakref.ref(local, arrived.put)  # the newer comes first

    thread = threading.Thread(target=lambda: [dive(depth) for depth in range(200)], daemon=True)
    thread.start()
    for depth in range(200):
        arrived.get()
        (found,) = [each for each in reader.threads() if each.tid == thread.native_id]
        assert not found.is_torn and found.names.count("dive") == depth, (depth, found)
        orders.put(None)
    thread.join()
    """
    reader_lab.run(program)
