"""`fsprof stacks`: what each thread does now, and what the parent's threads did at the fork."""

import json

from tests.support import wait_for
from tests.worker.test_faults import suspend

ARMED = {"FSPROF": "1", "PYTHONWARNINGS": "ignore::DeprecationWarning"}

# Returns once `thread` is in the function of that name. Any frame will do for a child that is stuck.
HELPERS = """
    import os, sys, threading
    import forksafe_prof

    def await_frame(thread, name):
        def names():
            frame = sys._current_frames().get(thread.ident)
            while frame:
                yield frame.f_code.co_name
                frame = frame.f_back
        wait_for(lambda: name in names())

    def run_thread(name, target, *args):
        thread = threading.Thread(target=target, args=args, name=name, daemon=True)
        thread.start()
        return thread

    never = threading.Lock()
    never.acquire()
"""


def stacks(lab, *flags, code=0):
    result = json.loads(lab.fsprof("stacks", "--json", "--timeout", "10s", *flags, code=code).stdout)
    return {worker["pid"]: worker for worker in result["workers"]}, result["groups"]


def names(thread):
    return [frame["name"] for frame in thread["frames"]]


def source(frame):
    with open(frame["file"]) as file:
        return file.readlines()[frame["line"] - 1].strip()


def test_a_child_stuck_on_a_lock_shows_the_waiter_and_the_thread_that_held_it(lab):
    program = """
    cache_lock, holding, forked = threading.Lock(), threading.Event(), threading.Lock()
    forked.acquire()

    def refresh_cache():
        with cache_lock:
            holding.set(); forked.acquire()

    def read_cache():
        os.write(1, b"%d\\n" % os.getpid()); cache_lock.acquire()  # tell() would be one more frame

    def launch():
        if not os.fork():
            read_cache()

    refresher = run_thread("refresher", refresh_cache)
    holding.wait()
    wait_for(lambda: sys._current_frames()[refresher.ident].f_code.co_name == "refresh_cache")
    launch()
    forked.release()
    refresher.join()  # so only the note can know of it
    tell(0)
    os.wait()
    """
    parent = lab.start(HELPERS + program, env=ARMED)
    child = max(int(parent.hear()), int(parent.hear()))
    workers, _ = stacks(lab)

    (waiter,) = workers[child]["threads"]
    assert (waiter["tid"], names(waiter)) == (child, ["<module>", "launch", "read_cache"])
    (fork,) = workers[child]["forks"]
    assert (fork["parent"], fork["forker"]["name"]) == (parent.pid, "MainThread")
    assert list(map(source, fork["forker"]["frames"])) == ["launch()", "if not os.fork():"]
    (holder,) = fork["other_threads"]
    assert (holder["name"], names(holder)[-1]) == ("refresher", "refresh_cache")
    assert source(holder["frames"][-1]) == "holding.set(); forked.acquire()"
    assert workers[parent.pid]["forks"] == []

    text = lab.fsprof("stacks", "--pid", child, "--timeout", "10s").stdout
    now, _, then = text.partition("was forked")
    assert "1 worker, 1 thread" in now and "cache_lock.acquire()" in now
    assert '"refresher", at the fork' in then and "refresh_cache (" in then


def test_a_worker_that_is_stuck_in_c_answers_and_is_said_to_hold_the_gil(lab):
    program = """
    import ctypes

    def stuck():
        ctypes.PyDLL(None).system(b"echo inside; read line")

    await_frame(run_thread("bystander", lambda: never.acquire()), "<lambda>")
    stuck()
    """
    worker = lab.start(HELPERS + program, env=ARMED | {"PYTHON_GIL": "1"})
    worker.hear()
    main, bystander = stacks(lab)[0][worker.pid]["threads"]
    assert (names(main), main["holds_gil"], bystander["holds_gil"]) == (["<module>", "stuck"], True, False)
    assert ".system(" in source(main["frames"][-1])
    text = lab.fsprof("stacks", "--timeout", "10s").stdout
    assert ['"MainThread"' in line for line in text.splitlines() if "holding the GIL" in line] == [True]


def test_the_note_is_of_the_fork_itself_and_not_of_an_earlier_hook(lab):
    program = """
    def moved_on():
        never.acquire()

    def work():
        go.wait()
        moved_on()

    def late_hook():  # registered before ours, so it runs after
        go.set()
        await_frame(thread, "moved_on")

    go = threading.Event()
    os.register_at_fork(before=late_hook)
    forksafe_prof.start()
    thread = run_thread("mover", work)
    if not os.fork():
        tell(os.getpid())
    never.acquire()
    """
    child = int(lab.start(HELPERS + program, env=ARMED | {"FSPROF": None}).hear())
    (fork,) = stacks(lab)[0][child]["forks"]
    assert [names(thread)[-1] for thread in fork["other_threads"]] == ["moved_on"]


def test_a_fork_by_a_thread_is_remembered_through_a_later_one_and_a_fork_from_c_says_so(lab):
    program = """
    import ctypes

    def second_fork():
        if not os.fork():
            tell("grandchild", os.getpid())
            if not ctypes.PyDLL(None).fork():
                forksafe_prof.status()
                tell("foreign", os.getpid())
        never.acquire()

    def first_fork():
        if not os.fork():
            second_fork()

    run_thread("forker", first_fork)
    never.acquire()
    """
    parent = lab.start(HELPERS + program, env=ARMED)
    grandchild, foreign = (int(parent.hear().split()[1]) for _ in range(2))
    workers, _ = stacks(lab)
    latest, earlier = workers[grandchild]["forks"]
    assert (names(latest["forker"])[-1], latest["other_threads"]) == ("second_fork", [])
    assert (earlier["parent"], earlier["forker"]["name"]) == (parent.pid, "forker")
    assert [thread["name"] for thread in earlier["other_threads"]] == ["MainThread"]
    assert [(t["tid"], "second_fork" in names(t)) for t in workers[foreign]["threads"]] == [(foreign, True)]
    assert [fork["forker"] and fork["forker"]["name"] for fork in workers[foreign]["forks"]] == [
        None,
        "forker",
    ]
    assert (
        "from C: its threads at that moment are not known" in lab.fsprof("stacks", "--timeout", "10s").stdout
    )


def test_a_threads_child_answers_though_it_blocks_in_its_first_line(lab):
    program = """
    def spawn():
        tell(os.fork() or never.acquire())

    run_thread("spawner", spawn)
    never.acquire()
    """
    child = int(lab.start(HELPERS + program, env=ARMED).hear())
    workers = wait_for(lambda: (found := stacks(lab)[0]) and child in found and found)
    assert names(workers[child]["threads"][0])[-1] == "spawn"


def test_equal_stacks_are_grouped_and_a_silent_worker_has_its_kernel_state(lab):
    program = """
    def idle():
        tell(os.getpid()); never.acquire()

    for number in range(4):
        if not os.fork():
            forksafe_prof.set_role(f"idler {number}")
            idle()
    os.wait()
    """
    parent = lab.start(HELPERS + program, env=ARMED)
    stopped, *idlers = (int(parent.hear()) for _ in range(4))
    wait_for(lambda: all(names(w["threads"][0])[-1] != "tell" for w in stacks(lab)[0].values()))
    assert [w["role"] for w in stacks(lab, "--role", "idler 2")[0].values()] == ["idler 2"]
    suspend(stopped)

    workers, groups = stacks(lab, "--timeout", "100ms", code=3)
    assert [{thread["pid"] for thread in group["threads"]} for group in groups] == [{parent.pid}, set(idlers)]
    assert (workers[stopped]["answered"], workers[stopped]["reason"]) == (False, "it is stopped")
    assert [(t["tid"], t["state"], t["frames"]) for t in workers[stopped]["threads"]] == [
        (stopped, "stopped", [])
    ]
    text = lab.fsprof("stacks", "--timeout", "100ms", code=3).stdout
    assert "3 threads:" in text and text.count("idle (") == 1 and text.count("no other Python thread") == 1
    assert f"No stacks from pid {stopped}" in text
    assert (
        "no armed process matches"
        in lab.fsprof("stacks", "--job", "nobody", "--timeout", "10ms", code=1).stderr
    )


def test_odd_names_stay_text_and_too_much_is_counted(lab):
    program = r"""
    odd = 'a"\\\x1b[2J\n\xe9\U0001f600\udc80'

    def dive(depth):
        return dive(depth - 1) if depth else (arrived.append(1), never.acquire())

    dive.__code__ = dive.__code__.replace(co_qualname=odd, co_filename="/" + "d" * 5000 + "/end.py")
    arrived = []
    for number in range(40):
        run_thread(odd, dive, 300 if number < 20 else 80 + number)
    wait_for(lambda: len(arrived) == 40)
    if not os.fork():
        tell(os.getpid())
    never.acquire()
    """
    parent = lab.start(HELPERS + program, env=ARMED)
    child = int(parent.hear())
    workers, _ = stacks(lab)
    odd = 'a"\\\x1b[2J\n\xe9\U0001f600\\udc80'
    main, *divers = workers[parent.pid]["threads"]
    assert main["name"] == "MainThread" and {thread["name"] for thread in divers} == {odd}
    assert all(t["depth"] == 304 and names(t)[3:] == [odd] * 253 for t in divers[:20]) and len(divers) > 20
    assert (names(divers[0])[0], divers[0]["cut_at"]) == ("Thread._bootstrap", 64)
    assert divers[0]["frames"][-1]["file"].endswith("dd/end.py")
    assert len(divers) + workers[parent.pid]["threads_left_out"] == 40 > len(divers)
    (fork,) = workers[child]["forks"]
    assert len(fork["other_threads"]) + fork["threads_left_out"] == 40
    text = lab.fsprof("stacks", "--timeout", "10s").stdout
    assert "\x1b" not in text and "too many to show" in text and "... 48 more frames" in text


def test_the_config_thread_is_never_shown(lab):
    """A question starts it in a blocked worker with two threads, and is answered just as it leaves."""
    program = """
    for _ in range(23):
        if not os.fork():
            break
    run_thread("bystander", never.acquire)
    tell("ready")
    never.acquire()
    """
    parent = lab.start(HELPERS + program, env=ARMED)
    for _ in range(24):
        parent.hear()
    for _ in range(12):
        workers, _ = stacks(lab)
        assert [len(worker["threads"]) for worker in workers.values()] == [2] * 24
