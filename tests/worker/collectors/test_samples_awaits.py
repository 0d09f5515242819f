"""The time of an idle event loop goes to the coroutines that it waits on. Each case has its own thread."""

import re
import sysconfig

import pytest

from tests.support import require
from tests.worker.collectors.sampled import Job

PRELUDE = """
    import asyncio, os, socket, sys, threading
    from asyncio import create_task, gather, sleep
    FOR_EVER = 10_000
    kept = []
    def keep(value):
        kept.append(value)
        return value
    def start(*cases, run=asyncio.run):
        for case in cases:
            threading.Thread(target=lambda case=case: run(case()), name=case.__name__, daemon=True).start()

    async def query(): await sleep(FOR_EVER)
    async def other_query(): await sleep(FOR_EVER)
    async def stuck(): await keep(asyncio.Event()).wait()
    async def heartbeat():
        while True: await sleep(FOR_EVER)
    async def quick(): pass
"""

CASES = """
    async def direct():
        keep([create_task(stuck()), create_task(heartbeat()), create_task(quick())])
        await query()
    async def on_task():
        keep(create_task(heartbeat()))
        await create_task(query())
    async def on_gather():
        keep(create_task(heartbeat()))
        await gather(quick(), stuck(), query(), gather(other_query()))
    async def on_wait():
        keep(create_task(heartbeat()))
        await asyncio.wait([create_task(stuck()), create_task(query())])
    async def on_wait_for():
        keep(create_task(heartbeat()))
        await asyncio.wait_for(query(), FOR_EVER)
    async def on_group():
        keep(create_task(heartbeat()))
        async with asyncio.TaskGroup() as group:
            group.create_task(stuck()), group.create_task(query())
    async def on_shield():
        await asyncio.shield(query())
    async def rows():
        yield await query()
    class Awaitable:
        def __await__(self): return next_row().__await__()
    async def next_row():
        await anext(rows(), None)
    async def through_wrappers():
        await Awaitable()
    async def on_socket():
        keep(create_task(heartbeat()))
        reader, _ = keep(await asyncio.open_connection(sock=keep(socket.socketpair())[0]))
        await reader.readline()
    async def on_pipe():
        reader = asyncio.StreamReader()
        pipe = open(os.pipe()[0], "rb")
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        await reader.readline()
    async def on_child():
        child = await asyncio.create_subprocess_exec("cat", stdin=-1)
        await child.wait()
    never = threading.Lock()
    never.acquire()
    async def on_thread():
        keep(create_task(heartbeat()))
        await asyncio.to_thread(never.acquire)
    async def on_queue():
        keep([create_task(stuck()), create_task(query())])
        await keep(asyncio.Queue()).get()
    async def only_locks():
        keep(create_task(stuck()))
        await keep(asyncio.Queue()).get()
    async def idle_server():
        keep(create_task(stuck()))
        await (await asyncio.start_unix_server(print, f"{os.getpid()}.idle")).serve_forever()
    async def busy_server():
        keep(create_task(query()))
        await (await asyncio.start_unix_server(print, f"{os.getpid()}.busy")).serve_forever()
    async def for_ever():
        await asyncio.Future()
    async def parked_server():
        keep(create_task(query()))
        await for_ever()
    async def first(tasks): await tasks[1]
    async def second(tasks): await tasks[0]
    async def ring():
        tasks = []
        tasks += create_task(first(tasks)), create_task(second(tasks))
        await tasks[0]
    async def recurse(depth): await (recurse(depth - 1) if depth else query())
    async def deep(): await recurse(300)
"""
# By case: the program's functions in each chain, the state, and how many tasks there are.
EXPECTED = {
    "direct": ({"direct query"}, "sleep", 3),
    "on_task": ({"on_task query"}, "sleep", 3),
    "on_gather": ({"on_gather query", "on_gather other_query"}, "sleep", 5),
    "on_wait": ({"on_wait query"}, "sleep", 4),
    "on_wait_for": ({"on_wait_for query"}, "sleep", 3 if sysconfig.get_python_version() == "3.11" else 2),
    "on_group": ({"on_group query"}, "sleep", 4),
    "on_shield": ({"on_shield query"}, "sleep", 2),
    "through_wrappers": ({"through_wrappers next_row rows query"}, "sleep", 1),
    "on_socket": ({"on_socket"}, "socket", 2),
    "on_pipe": ({"on_pipe"}, "pipe", 1),
    "on_child": ({"on_child"}, "child", 1),
    "on_thread": ({"on_thread"}, "lock", 2),
    "on_queue": ({"query"}, "sleep", 3),
    "only_locks": ({"only_locks"}, "lock", 2),
    "idle_server": ({"idle_server"}, "socket", 2),
    "busy_server": ({"query"}, "sleep", 2),
    "parked_server": ({"query"}, "sleep", 2),
    "ring": ({"ring first second"}, "lock", 3),
    "deep": ({"deep recurse query"}, "sleep", 1),
}
LIBRARY = re.compile("/(asyncio/|gevent/|uvloop/|threading.py)")


def chain(sample):
    """The program's own functions below `(await)`, without repeats; None if the loop was not idle."""
    names = [frame.name for frame in sample.frames]
    if "(await)" not in names:
        return None
    below = sample.frames[names.index("(await)") + 1 :]
    return " ".join(dict.fromkeys(frame.name for frame in below if not LIBRARY.search(frame.file)))


def settle(job, expected):
    """Waits for each thread to show its chains, and checks that from then on it shows no other."""

    def seen(sampled, since_ns=0):
        found = {name: set() for name in expected}
        for sample in sampled.samples:
            if sample.until_ns > since_ns and (name := sampled.names.get(sample.tid)) in found:
                found[name].add((chain(sample), sample.wait, sample.tasks))
        return found

    wanted = {name: {(one, *rest) for one in chains} for name, (chains, *rest) in expected.items()}
    missing = {}

    def has_all(sampled):
        found = seen(sampled)
        missing.clear()
        missing.update({name: found[name] for name in wanted if not wanted[name] <= found[name]})
        return not missing

    try:
        since_ns = job.until(has_all).decoder.latest_ns
    finally:
        print(*missing.items(), sep="\n")
    job.now()
    sampled = job.now()
    for name, found in seen(sampled, since_ns).items():
        # A thread that another has woken can wait for a core or the GIL.
        assert {one for one in found if one[1] not in ("core", "gil")} <= wanted[name], name
    return sampled


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_an_idle_loop_shows_the_chain_that_it_waits_on(lab, library):
    require(library)
    code = f"{CASES}\n    import {library}\n    start({', '.join(EXPECTED)}, run={library}.run)"
    latest = settle(Job(lab, code, prelude=PRELUDE), EXPECTED).latest()

    *own, marker, outer, inner, sleep = [
        frame for frame in latest["direct"].frames if "uvloop" not in frame.file
    ]
    assert own[-1].name == ("Runner.run" if library == "uvloop" else "BaseEventLoop._run_once")
    assert marker == ("(await)", "", 0, 0)
    assert (outer.line - outer.first_line, inner.line - inner.first_line, sleep.name) == (2, 0, "sleep")
    assert latest["deep"].cut
    if library == "asyncio":
        assert latest["on_child"].subject.startswith("pid ")


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_the_main_task_is_known_without_asyncio_run(lab, library):
    require(library)
    code = f"""{CASES}
    import {library}
    start(on_task, run=lambda main: {library}.new_event_loop().run_until_complete(main))
    """
    settle(Job(lab, code, prelude=PRELUDE), {"on_task": EXPECTED["on_task"]})


def test_a_call_that_blocks_the_loop_keeps_its_stack_and_says_how_many_tasks_there_are(lab):
    code = """
    async def blocker():
        keep([create_task(query()) for _ in range(6)])
        await sleep(0)
        hear()
    asyncio.run(blocker())
    """
    job = Job(lab, code, prelude=PRELUDE)
    sampled = job.until(lambda sampled: any(one.wait == "pipe" for one in sampled.inside("blocker")))
    job.until(lambda sampled: sampled.latest()["MainThread"].tasks == 7)
    assert [chain(one) for one in sampled.inside("hear")] == [None] * len(sampled.inside("hear"))
    job.tell()
    job.until(lambda sampled: not sampled.latest()["MainThread"].tasks)
    states = job.finish().find(cat="python_state")
    assert {7, None} <= {state["args"].get("tasks") for state in states}


def test_tasks_that_take_turns_leave_the_sampler_idle(lab):
    code = """
    async def both(): await gather(query(), other_query())
    start(both)
    """
    job = Job(lab, code, prelude=PRELUDE)
    since_ns = job.until(lambda sampled: sampled.is_idle and sampled.inside("(await)")).decoder.latest_ns

    def have_both_had_a_turn(sampled):
        later = {chain(sample) for sample in sampled.samples if sample.until_ns > since_ns}
        return sampled.is_idle and {"both query", "both other_query"} <= later

    job.until(have_both_had_a_turn)


def test_among_thousands_of_tasks_the_one_that_waits_for_an_event_is_found(lab):
    """With many more, whether one search reaches them all would depend on where the allocator put them."""
    code = """
    async def limited(semaphore):
        async with semaphore: await query()
    async def crowd():
        semaphore = asyncio.Semaphore(1)
        await gather(*[limited(semaphore) for _ in range(3000)])
    async def server():
        keep([create_task(stuck()) for _ in range(3000)] + [create_task(query())])
        await asyncio.Future()
    start(crowd, server)
    """
    expected = {"crowd": ({"crowd limited query"}, "sleep", 3000), "server": ({"query"}, "sleep", 3000)}
    settle(Job(lab, code, prelude=PRELUDE), expected)


def test_loops_that_one_look_has_no_time_for_are_read_at_later_looks(lab):
    """One look may read about 25 of these."""
    code = """
    async def wide():
        await gather(*[recurse(500) for _ in range(30)])
    async def recurse(depth): await (recurse(depth - 1) if depth else query())
    for number in range(40):
        threading.Thread(target=asyncio.run, args=[wide()], name=f"loop {number}", daemon=True).start()
    """
    # Before the capture, so that the first look finds them all.
    prelude = f"""{PRELUDE}{code}
    def innermost(): return [frame.f_code.co_name for frame in _sys._current_frames().values()]
    wait_for(lambda: innermost().count("select") == 40)
    """

    def have_all_been_read(sampled):
        return len({sample.tid for sample in sampled.inside("query") if sample.tasks == 30}) == 40

    Job(lab, "", prelude=prelude).until(have_all_been_read)


GREENLETS = """
    import os, socket, threading
    import gevent, gevent.event, gevent.pool, gevent.queue, gevent.server, gevent.socket
    from gevent import sleep, spawn
    FOR_EVER = 10_000
    def query(): sleep(FOR_EVER)
    def other_query(): list(map(sleep, [FOR_EVER]))
    def stuck(): gevent.event.Event().wait(FOR_EVER)
    def heartbeat(): sleep(FOR_EVER)

    def alone(): query()
    def direct():
        kept = spawn(stuck), spawn(heartbeat), spawn(int)
        query()
    def on_join():
        spawn(heartbeat)
        spawn(query).join()
    def on_joinall():
        spawn(heartbeat)
        gevent.joinall([spawn(int), spawn(stuck), spawn(query), spawn(other_query)])
    def on_pool():
        spawn(heartbeat)
        pool = gevent.pool.Pool()
        pool.spawn(query)
        pool.join()
    def on_socket():
        spawn(heartbeat)
        pair = gevent.socket.socketpair()
        pair[0].recv(1)
    def on_queue():
        kept = spawn(stuck), spawn(query)
        gevent.queue.Queue().get()
    def server():
        listener = gevent.socket.socket(socket.AF_UNIX)
        listener.bind(f"{os.getpid()}.server")
        listener.listen()
        spawn(query)
        gevent.server.StreamServer(listener, print).serve_forever()
    for case in (alone, direct, on_join, on_joinall, on_pool, on_socket, on_queue, server):
        threading.Thread(target=case, name=case.__name__, daemon=True).start()
"""


@pytest.mark.parametrize("is_late", [False, True])
def test_an_idle_hub_shows_the_greenlet_that_it_waits_on(lab, is_late):
    """If `is_late`, the greenlets were spawned before the process was armed."""
    require("gevent")
    await_hubs = """
    def innermost(): return [frame.f_code.co_qualname for frame in _sys._current_frames().values()]
    wait_for(lambda: innermost().count("Hub.run") == 8)
    """
    job = Job(lab, "", prelude=GREENLETS + await_hubs) if is_late else Job(lab, GREENLETS)
    expected = {
        "alone": ({"alone query"}, "sleep", 1),
        "direct": ({"direct query"}, "sleep", 3),
        "on_join": ({"on_join query"}, "sleep", 3),
        "on_joinall": ({"on_joinall query", "on_joinall other_query"}, "sleep", 5),
        "on_pool": ({"on_pool query"}, "sleep", 3),
        "on_socket": ({"on_socket"}, "socket", 2),
        "on_queue": ({"query"}, "sleep", 3),
        "server": ({"query"}, "sleep", 2),
    }
    frames = settle(job, expected).latest()["direct"].frames
    assert [frame.name for frame in frames[:2]] == ["Hub.run", "(await)"]
