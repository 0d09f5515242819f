"""`fsprof stacks` on real processes: steps, source lines, idle threads, and the two looks at ranks."""

import json
import time

from tests.cli.test_stacks import ARMED, HELPERS, names, stacks
from tests.control.cluster.simulated import SimulatedHosts
from tests.support import wait_for

# A barrier of its own, which nobody else reaches, is as good as a collective.
RANK = """
    import ctypes, multiprocessing, os, sys, time, forksafe_prof as fp
    barrier = multiprocessing.get_context("fork").Barrier(2)
    for _ in range(3):
        fp.step()
    tell()
    while sys.argv[1] == "steps":
        fp.step(); time.sleep(0.001)
    while sys.argv[1] == "loops": time.sleep(0.001)
    if sys.argv[1] == "moves":
        exec(compile("time.sleep(0.01)\\n" * 20_000, "/me/long.py", "exec"))
    if sys.argv[1] == "waits":
        barrier.wait()
    ctypes.PyDLL(None).pause()
"""


def start_rank(lab, script, number, does, env=None):
    variables = ARMED | {"RANK": number, "WORLD_SIZE": 3, "PYTHON_GIL": "1"} | (env or {})
    rank = lab.spawn(lab.python, script, does, env=variables)
    rank.hear()
    return rank


def test_a_rank_that_is_stuck_in_c_on_another_host_is_named_with_its_step_and_line(lab):
    hosts, script, began = SimulatedHosts(lab), lab.script(RANK), time.monotonic()

    def look():
        (world,) = hosts.json("stacks", "a,b", "--timeout", "10s")["worlds"]
        return world["verdict"]["kind"] == "absent" and world["ranks"][1]["stood_still"] and world

    try:
        start_rank(lab, script, 0, "waits", hosts.env("a"))
        stuck = start_rank(lab, script, 1, "hangs", hosts.env("b"))
        world = wait_for(look)
        text = lab.fsprof("stacks", *hosts.flags("a,b"), "--timeout", "10s").stdout
    finally:
        hosts.close()
    assert [(rank["host"], rank["step"]) for rank in world["ranks"]] == [("a", 3), ("b", 3)]
    assert 0 < world["ranks"][1]["step_age_s"] < time.monotonic() - began
    threads, _, ranks = text.partition("\nRanks of ")
    assert f"b pid {stuck.pid} (rank 1, step 3), thread" in threads
    assert "ctypes.PyDLL(None).pause()" in threads and "ctypes.PyDLL(None).pause()" in ranks
    assert "\nRank 1 is not in the Barrier.wait that rank 0 waits in. Rank 2 was not seen.\n" in ranks


def test_the_second_look_tells_who_stepped_who_woke_and_who_moved(lab):
    script = lab.script(RANK)
    first = start_rank(lab, script, 0, "steps", {"MASTER_ADDR": "localhost", "MASTER_PORT": 1})
    start_rank(lab, script, 1, "loops")
    start_rank(lab, script, 2, "moves")

    def look():  # a stall may last through both looks
        found = json.loads(lab.fsprof("stacks", "--json", "--timeout", "10s").stdout)
        (world,) = found["worlds"]
        assert {each["pid"]: each["master"] for each in found["workers"]}[first.pid] == "localhost:1"
        return [(rank["stood_still"], rank["slept"]) for rank in world["ranks"]]

    wait_for(lambda: look() == [(False, False), (True, False), (False, False)])


def test_the_users_line_is_shown_above_a_librarys_until_the_file_changes(lab):
    worker = lab.start("import threading\ntell(); threading.Event().wait()  # mine", env=ARMED)
    worker.hear()
    wait_for(lambda: names(stacks(lab)[0][worker.pid]["threads"][0])[-1] == "Condition.wait")
    lines = lab.fsprof("stacks", "--timeout", "10s").stdout.splitlines()
    assert lines[2].startswith(f"pid {worker.pid} (program0.py), ")
    assert [line.strip() for line in lines if line.startswith(" " * 6)] == [
        "tell(); threading.Event().wait()  # mine",
        "waiter.acquire()",
    ]
    (lab.folder / "program0.py").write_text("another line\n" * 50)
    text = lab.fsprof("stacks", "--timeout", "10s").stdout
    assert "another line" not in text and "(the file has changed since the process started)" in text


THREADS = """
    import asyncio, concurrent.futures, multiprocessing, queue, time

    library = {"time": time, "asyncio": asyncio}
    exec(compile('''if True:
        def serve(wait): wait()
        def beat():
            while True: time.sleep(100)
        def deep(wait, depth=4): deep(wait, depth - 1) if depth else wait()
        def retry(): beat()
        async def fetch(): await asyncio.Event().wait()
    ''', "/env/site-packages/library.py", "exec"), library)

    def start(name, function, *args):
        return run_thread(name, library[function], *args)

    start("idle event", "serve", threading.Event().wait)
    start("idle queue", "serve", queue.Queue().get)
    start("idle beat", "beat")
    run_thread("idle loop", asyncio.new_event_loop().run_forever)
    pool = concurrent.futures.ThreadPoolExecutor(1, "idle pool")
    pool.submit(int).result()
    fed = multiprocessing.get_context("fork").Queue()
    fed.put(1), fed.get()
    fed._thread.name = "idle feeder"

    run_thread("own code", lambda: threading.Event().wait())
    start("lock", "serve", never.acquire)
    start("semaphore", "serve", threading.Semaphore(0).acquire)
    start("future", "serve", concurrent.futures.Future().result)
    start("deep", "deep", threading.Event().wait)
    start("retry", "retry")
    loop = asyncio.new_event_loop()
    task = loop.create_task(library["fetch"]())
    run_thread("tasks", loop.run_forever)
    busy = concurrent.futures.ThreadPoolExecutor(1, "task")
    busy.submit(threading.Event().wait)
    full = multiprocessing.get_context("fork").Queue()
    full.put(bytes(1 << 20))
    full._thread.name = "full pipe"
    tell(threading.active_count()); hear()
    threading.enumerate()[1].join()
"""


def test_only_threads_that_wait_for_work_are_folded_and_none_while_one_is_joined(lab):
    worker = lab.start(HELPERS + THREADS, env=ARMED)
    assert worker.hear() == "16"

    def threads():
        return stacks(lab)[0][worker.pid]["threads"]

    # Each gets to its wait in its own time, and is not idle before that.
    wait_for(lambda: all(thread["state"] == "sleeping" and thread["depth"] for thread in threads()))
    wait_for(lambda: all(thread["idle"] == thread["name"].startswith("idle") for thread in threads()))
    text = lab.fsprof("stacks", "--timeout", "10s").stdout
    assert '\n6 idle library threads folded away ("idle ' in text and text.count("\npid ") == 10
    text = lab.fsprof("stacks", "--all", "--timeout", "10s").stdout
    assert "folded away" not in text and text.count("\npid ") == 16
    worker.tell()
    wait_for(lambda: not any(thread["idle"] for thread in threads()))


def test_a_main_thread_is_never_folded(lab):
    program = "import threading, os; os.write(1, b'\\n'); threading.Event().wait()"
    worker = lab.spawn(lab.python, "-c", program, env=ARMED)
    worker.hear()

    def waiting():
        (main,) = stacks(lab)[0][worker.pid]["threads"]
        return names(main)[-1] == "Condition.wait" and main["state"] == "sleeping" and main

    assert not wait_for(waiting)["idle"]
