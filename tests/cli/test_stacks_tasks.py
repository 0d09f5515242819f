"""`fsprof stacks` lists each thread's suspended tasks and greenlets."""

import pytest

from tests.cli.test_stacks import ARMED, names, source, stacks
from tests.support import require, wait_for

TASKS = """
    import asyncio, {library}
    async def stuck_on_lock(lock):
        await lock.acquire()
    async def nap(): await asyncio.sleep(10_000)
    async def main():
        lock = asyncio.Lock()
        await lock.acquire()
        tasks = [asyncio.create_task(stuck_on_lock(lock), name="stuck \\u00e9")]
        tasks += [asyncio.create_task(nap()) for _ in range(10_000)]
        await asyncio.sleep(0)
        tell("blocked"); hear()
        tell("idle"); await tasks[0]
    {library}.run(main())
"""


def tasks_of(lab, program):
    (thread,) = stacks(lab)[0][program.pid]["threads"]
    assert not thread["tasks_left_out"] and not thread["tasks_unread"]
    return thread["tasks"]


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_suspended_tasks_are_folded_by_stack_whether_the_loop_is_blocked_or_idle(lab, library):
    require(library)
    program = lab.start(TASKS.format(library=library), env=ARMED)
    assert program.hear() == "blocked"
    stuck, napping = tasks_of(lab, program)
    assert (stuck["kind"], stuck["count"], stuck["names"]) == ("task", 1, ["stuck é"])
    assert names(stuck) == ["stuck_on_lock", "Lock.acquire"]
    assert source(stuck["frames"][0]) == "await lock.acquire()"
    assert (names(napping), napping["count"], len(napping["names"])) == (["nap", "sleep"], 10_000, 8)
    assert all(name.startswith("Task-") for name in napping["names"])
    text = lab.fsprof("stacks", "--timeout", "10s").stdout
    assert '  1 suspended task ("stuck é"):\n      stuck_on_lock (' in text
    assert '  10000 suspended tasks ("Task-' in text

    program.tell()
    assert program.hear() == "idle"
    wait_for(lambda: any("main" in names(tasks) for tasks in tasks_of(lab, program)))


def test_tasks_with_too_many_different_stacks_are_counted(lab):
    code = """
    import asyncio
    async def main():
        for number in range(2000):
            file = "\\u00e9" * 300 + str(number)
            exec(compile("async def nap(): await asyncio.sleep(10_000)", file, "exec"), globals())
            asyncio.create_task(nap())
        await asyncio.sleep(0)
        tell(); hear()
    asyncio.run(main())
    """
    program = lab.start(code, env=ARMED)
    program.hear()
    (thread,) = stacks(lab)[0][program.pid]["threads"]
    assert thread["tasks"] and len(thread["tasks"]) + thread["tasks_left_out"] == 2000
    assert "too many different stacks" in lab.fsprof("stacks", "--timeout", "10s").stdout


def test_suspended_greenlets_are_listed_while_another_blocks_the_hub(lab):
    require("gevent")
    code = """
    import gevent, gevent.lock
    def stuck_on_lock(lock):
        lock.acquire()
    def nap(): gevent.sleep(10_000)
    def block(): tell(); hear()
    def main():
        stuck = gevent.spawn(stuck_on_lock, gevent.lock.Semaphore(0))
        stuck.name = "stuck"
        for _ in range(1000): gevent.spawn(nap)
        gevent.spawn(block).join()
    main()
    """
    program = lab.start(code, env=ARMED | {"PYTHONWARNINGS": "ignore"})
    program.hear()
    found = {
        tuple(names(tasks)): (tasks["kind"], tasks["count"], tasks["names"])
        for tasks in tasks_of(lab, program)
    }
    assert found == {
        ("<module>", "main"): ("greenlet", 1, ["main"]),
        ("stuck_on_lock",): ("greenlet", 1, ["stuck"]),
        ("nap", "sleep"): ("greenlet", 1000, []),
    }


def test_a_child_forked_inside_a_task_has_only_the_tasks_of_its_own_loop(lab):
    code = """
    import asyncio, os
    async def nap(): await asyncio.sleep(10_000)
    async def childs_nap(): await asyncio.sleep(10_000)
    async def block(sleeper):
        task = asyncio.create_task(sleeper())
        await asyncio.sleep(0)
        if sleeper is childs_nap:
            tell(); hear()
        elif os.fork():
            os.wait()
        else:
            tell(os.getpid()); hear()
            asyncio.run(block(childs_nap))
    asyncio.run(block(nap))
    """
    program = lab.start(code, env=ARMED)
    pid = int(program.hear())

    def childs_tasks():
        (thread,) = wait_for(lambda: stacks(lab)[0].get(pid))["threads"]
        return [names(tasks) for tasks in thread.get("tasks", ())]

    assert childs_tasks() == []
    program.tell()
    program.hear()
    assert childs_tasks() == [["childs_nap", "sleep"]]


def test_a_thread_does_not_get_the_greenlets_of_an_ended_one_that_had_its_ident(lab):
    require("gevent")
    code = """
    import gevent, os, threading
    kept, idents = [], set()
    def spawn_and_end():
        idents.add(threading.get_ident())
        kept.append(gevent.spawn(gevent.sleep, 10_000))
        gevent.sleep(0)
    def block_if_reused():
        if threading.get_ident() in idents:
            tell(); hear()
    while True:
        for target in spawn_and_end, block_if_reused:
            thread = threading.Thread(target=target, name=target.__name__)
            thread.start()
            thread.join()
    """
    program = lab.start(code, env=ARMED | {"PYTHONWARNINGS": "ignore"})
    program.hear()
    threads = {thread["name"]: thread for thread in stacks(lab)[0][program.pid]["threads"]}
    assert "tasks" not in threads["block_if_reused"]
