"""The reader against threads that go on running."""

import json
import os
import sys

import pytest

from tests.support import FREE_THREADED

# Each piece of work changes frames every few tens of nanoseconds, far faster than a stack is read.
WORK = """
    import asyncio, collections, itertools, json, os, sys
    from reader_driver import sample

    def numbers(n):
        for i in range(n):
            yield i
    def shifted(n):
        for x in numbers(n):
            yield x + 1
    def generators(): return sum(shifted(20_000))

    def negate(x): return -x
    def callbacks(): sorted(range(5000), key=negate)

    def shorter(x):
        for i in range(10): x += i
        return x
    def longer(x):
        for i in range(30): x += i
        return x
    def short_functions():
        for i in range(2000):
            shorter(i)
            longer(i)

    async def leaf(x):
        for i in range(10): x += i
    async def branch():
        for i in range(200): await leaf(i)
        await asyncio.sleep(0)
    async def task():
        for _ in range(10): await branch()
    async def tasks(): await asyncio.gather(*[task() for _ in range(10)])
    loop = asyncio.new_event_loop()
    def coroutines(): loop.run_until_complete(tasks())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="on one core, nothing tears")
@pytest.mark.parametrize("work", ["generators", "callbacks", "short_functions", "coroutines"])
def test_torn_stacks_are_mended_to_the_shares_of_a_run_on_one_core(reader_lab, work):
    program = """
    own_core, other_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {own_core})
    counts = {own_core: collections.Counter(), other_core: collections.Counter()}
    torn = 0
    for core in [own_core, other_core] * 4:
        read = sample(globals()[sys.argv[1]], 500, core=core, pause_us=100)
        # On a virtual core that the host has taken away, a thread stands still although its CPU clock runs.
        for thread, repeats in itertools.groupby(read):
            where = f":{thread.frames[-1].line}" if sys.argv[1] == "short_functions" else ""
            times = min(len(list(repeats)), 15)
            counts[core][" ".join(thread.names) + where] += times
            torn += times * thread.is_torn
    loop.close()
    tell(torn / counts[other_core].total())
    tell(json.dumps([{stack: n / each.total() for stack, n in each.items()} for each in counts.values()]))
    """
    torn, (still, moving) = map(json.loads, reader_lab.run(WORK + program, work).splitlines())
    # With no GIL, each new coroutine has another address. So more frames take a second copy, and about 15% of
    # the stacks are marked as torn, against 3%.
    most_torn, most_blended = (0.25, 0.07) if FREE_THREADED and work == "coroutines" else (0.15, 0.05)
    assert torn < most_torn  # a new reader has yet to see the callers that it needs
    assert all(stack.startswith("<module> sample") for stack in still)
    assert sum(share for stack, share in moving.items() if not stack.startswith("<module> sample")) < 0.005
    assert sum(share for stack, share in moving.items() if stack not in still) < most_blended
    # To drop or retry torn stacks is wrong by 20 points and more. Up to 3.12, the innermost frame takes two
    # reads to find, and these change between them.
    tolerance = 0.19 if sys.version_info < (3, 13) and work != "short_functions" else 0.13
    assert max(abs(still.get(stack, 0) - moving.get(stack, 0)) for stack in still | moving) < tolerance


@pytest.mark.parametrize("keeps_descriptors", [False, True])
def test_flat_out_against_threads_code_and_chunks_that_come_and_go(reader_lab, keeps_descriptors):
    program = f"""
    import os, sys, threading
    from reader_driver import sample

    def dive(n): return dive(n - 1) + 1 if n else 0
    def through_c(n): return sum(map(through_c, [n - 1])) if n else 0
    def chain(n): yield from chain(n - 1) if n else range(20)
    def fails(n): return fails(n - 1) if n else 1 / 0

    def churn():
        for number in range(20):
            name, names = f"made{{number}}", {{}}
            exec(compile(f"def {{name}}(): return sum(i for i in range(50))", name, "exec"), names)
            names.pop(name)()
            dive(700), through_c(30), list(chain(20))
            try: fails(20)
            except ZeroDivisionError: bytearray(1 << 20)

    def work():
        threads = [threading.Thread(target=churn, name="churn") for _ in range(3)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()

    sys.setswitchinterval(1e-4)
    cores = sorted(os.sched_getaffinity(0))
    read = sample(work, 3000, core=cores[-1], keeps_descriptors={keeps_descriptors}, with_names=True)
    main = [thread for thread in read if thread.tid == os.getpid()]
    assert len(main) == 3000 and len(read) > 3000
    assert all(thread.names[0] == "<module>" for thread in main if not thread.is_torn)
    assert sum(thread.is_torn for thread in read) < len(read) / 10
    made = {{frame[:2] for thread in read for frame in thread.frames if frame.name.startswith("made")}}
    assert sum(name.partition(".")[0] != file for name, file in made) <= 1, made
    """
    reader_lab.run(program)
