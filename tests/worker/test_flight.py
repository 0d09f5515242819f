"""The flight recorder, and `fsprof snapshot`."""

import json
import os
import shutil
import signal
import time

from forksafe_prof._spool import layout, rings
from tests.control.dynolog.peers import unshared
from tests.support import ROOT, Trace, wait_for

FLIGHT = {"FSPROF": "1", "FSPROF_FLIGHT": "10m", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
IMPORTS = """
    import os, signal, sys, threading
    import forksafe_prof
    from forksafe_prof import counter, instant, set_role, span, step
"""


def snapshot(lab, *flags):
    result = json.loads(lab.fsprof("snapshot", "--json", "-o", "past.json", *flags).stdout)
    assert lab.spools() == []
    return lab.trace("past.json"), result


def await_sample(lab, pid, function):
    def has_it(path):
        try:
            ring = rings.RingCopy(path)
        except (rings.Unpublished, FileNotFoundError):
            return False
        data = b"".join(chunk.data for chunk in ring.lanes[rings.SAMPLES])
        # A usage record follows the samples of the same moment.
        kinds = [kind for chunk in ring.lanes[rings.SAMPLES] for kind, *_ in ring.records(chunk)]
        return ring.pid == pid and function.encode() in data and kinds[-1] == layout.USAGE

    wait_for(lambda: any(map(has_it, lab.home.glob("flight/*.ring"))))


def configure(lab, text):
    (lab.folder / "new.toml").write_text(text)
    os.replace(lab.folder / "new.toml", lab.folder / "flight.toml")
    return FLIGHT | {"FSPROF_FLIGHT": None, "FSPROF_CONFIG": lab.folder / "flight.toml"}


def test_a_killed_workers_last_span_and_stack_are_shown(lab):
    program = """
    def decode_the_big_one():
        with span("decode", path="big.jpg"):
            os.write(1, b"%d\\n" % os.getpid()); signal.pause()  # a sample could end in tell()

    with span("parent's"):
        if not os.fork():
            set_role("loader")
            with span("read"):
                counter("queue", 3); instant("got it")
            decode_the_big_one()
        os.wait()
    tell("reaped"); hear()
    """
    parent = lab.start(IMPORTS + program, env=FLIGHT)
    child = int(parent.hear())
    await_sample(lab, child, "decode_the_big_one")
    os.kill(child, signal.SIGKILL)
    parent.hear()

    trace, result = snapshot(lab)
    read, decode = trace.spans(pid=child)
    assert (read["name"], decode["args"]) == ("read", {"path": "big.jpg", "fsprof.unfinished": True})
    assert trace.samples(pid=child, name="decode_the_big_one")
    assert all(trace.find(pid=child, name=name) for name in ("queue", "got it", "memory (MB)"))
    assert [span["name"] for span in trace.spans(pid=parent.pid)] == ["parent's"]
    assert trace.find(cat="fork", ph="f", pid=child)
    outcomes = {pid: (process["role"], process["outcome"]) for pid, process in trace.processes.items()}
    assert outcomes == {parent.pid: ("program0.py", "traced"), child: ("loader", "exited")}
    (vanished,) = result["vanished"]
    (thread,) = vanished["threads"]
    assert (vanished["pid"], thread["frames"][-1]["name"]) == (child, "decode_the_big_one")
    text = lab.fsprof("snapshot", "-o", "past.json").stdout
    assert "in span: decode(path=big.jpg)" in text and "decode_the_big_one (" in text

    trace, result = snapshot(lab, "--last", "1ms")
    assert list(trace.processes) == [parent.pid]
    assert f"pid {child} (loader) ended before this window" in result["notes"][0]
    assert list(snapshot(lab, "--role", "load*")[0].processes) == [child]


def test_a_flood_of_spans_keeps_the_newest_the_open_one_and_the_stack(lab):
    program = """
    def before_the_flood():
        tell(); hear()

    with span("outer", big="x" * 60_000):
        before_the_flood()
        for number in range(50_000):
            with span("inner", number=number):
                step()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    worker = lab.start(IMPORTS + program, env=FLIGHT)
    worker.hear()
    await_sample(lab, worker.pid, "before_the_flood")
    worker.tell()
    worker.finish(-signal.SIGKILL)
    trace, result = snapshot(lab)
    numbers = [span["args"]["number"] for span in trace.spans(name="inner")]
    assert len(numbers) > 3000 and numbers == list(range(50_000 - len(numbers), 50_000))
    steps = [int(span["name"].partition("#")[2]) for span in trace.steps()]
    assert len(steps) > 3000 and steps == list(range(50_001 - len(steps), 50_001))
    (outer,) = trace.spans(name="outer")
    assert outer["args"] == {"fsprof.began_earlier": True, "fsprof.unfinished": True}
    assert trace.samples(name="before_the_flood")
    reason = trace.processes[worker.pid]["reason"]
    assert "room for only its last" in reason and "1 events were too large" in reason
    assert "no worker is running" in result["notes"][0]


def test_a_thread_that_polls_does_not_fill_the_ring_with_its_wakes(lab):
    program = """
    for _ in range(20): _time.sleep(0.05)
    tell()
    hear()
    """
    worker = lab.start(IMPORTS + program, env=FLIGHT)
    worker.hear()
    await_sample(lab, worker.pid, "hear")
    states = snapshot(lab)[0].find(cat="python_state")
    assert states and not any("woke_us" in state["args"] for state in states)


def test_a_snapshot_of_a_ring_that_keeps_turning_has_whole_records_in_order(lab):
    program = """
    def flood(name):
        for number in range(10**9):
            with span(name, number=number, check=str(number) * (number % 7)):
                if number == 20_000:
                    tell()

    threading.Thread(target=flood, args=("b",), daemon=True).start()
    flood("a")
    """
    worker = lab.start(IMPORTS + program, env=FLIGHT)
    worker.hear(), worker.hear()
    for _ in range(2):
        trace, _ = snapshot(lab)
        assert trace.processes[worker.pid]["dropped"] == 0 and len(trace.spans()) > 1
        for name in "ab":
            found = [span["args"] for span in trace.spans(name=name)]
            assert all(args["check"] == str(args["number"]) * (args["number"] % 7) for args in found)
            numbers = sorted(args["number"] for args in found)
            assert numbers == list(range(numbers[0], numbers[-1] + 1) if numbers else ())


def test_a_chunk_that_is_written_over_while_it_is_copied_is_discarded(lab, monkeypatch):
    program = """
    while count := int(hear()):
        for _ in range(count):
            instant("x" * 1000)
        tell()
    """
    worker = lab.start(IMPORTS + program, env=FLIGHT)

    def write(count):
        worker.tell(count)
        worker.hear()

    def copy_during(count):
        """The writer goes on between the reader's look at the table and its copy of the first chunk."""
        pending, pread = [count], os.pread

        def interrupted(fd, size, offset):
            if offset and pending:
                write(pending.pop())
            return pread(fd, size, offset)

        with monkeypatch.context() as patch:
            patch.setattr(os, "pread", interrupted)
            return [chunk.turn for chunk in rings.RingCopy(lab.home / "flight/0.ring").lanes[rings.MARKS]]

    write(63 * 10 - 30)  # 63 fill a chunk
    assert copy_during(63 * 2) == [5, 6, 7, 8, 9, 10]
    assert copy_during(63 * 9) == list(range(14, 22))  # it was lapped, and started again


def test_the_samples_lane_turns_and_each_sample_still_has_its_stack(lab):
    program = """
    def spin(depth):
        return next_one[depth]() if depth < len(next_one) else (tell(os.getpid()), hear())

    while name := hear():
        next_one = []
        for depth in range(100):  # 40 KB of definitions
            long = f"{name}_{depth}_{'x' * 350}"
            exec(f"def {long}(): spin({depth + 1})\\nnext_one.append({long})")
        spin(0)
    """
    worker = lab.start(IMPORTS + program, env=FLIGHT | {"FSPROF_FLIGHT": "1m"})
    for number in range(16):
        worker.tell(f"round{number}")
        worker.hear()
        await_sample(lab, worker.pid, f"round{number}_99_")
        worker.tell()
    trace, _ = snapshot(lab)
    rounds = {int(s["name"][5:].partition("_")[0]) for s in trace.samples() if "_99_" in s["name"]}
    assert rounds == set(range(min(rounds), 16)) and 0 < min(rounds) < 10
    process = trace.processes[worker.pid]
    assert process["dropped"] == 0 and "of samples" in process["reason"] and process["role"] == "program0.py"


def test_it_runs_beside_a_capture_which_neither_gains_nor_loses(lab):
    program = lab.script(
        IMPORTS
        + """
    with span("outer"):
        if not os.fork():
            with span("child"):
                os._exit(0)
        os.wait()
        step()
    """
    )
    lab.fsprof("run", "--flight", "10m", "-o", "run.json", "--", lab.python, program)
    for trace in (lab.trace("run.json"), snapshot(lab)[0]):
        assert sorted(span["name"] for span in trace.spans()) == [
            "ProfilerStep#0",
            "ProfilerStep#1",
            "child",
            "outer",
        ]


def test_the_disk_is_bounded_and_a_worker_that_lived_a_while_outlasts_a_crowd(lab):
    program = """
    def fork(action):
        if not (pid := os.fork()):
            action()
            os._exit(0)
        return pid

    def live_a_while():
        set_role("victim")
        tell(os.getpid()), signal.pause()

    def born_earlier(flight, identity):
        identity.birth_ns -= 6 * 10**9
        return for_child(flight, identity)

    from forksafe_prof._worker.flight import Flight
    for_child, Flight.for_child = Flight.for_child, born_earlier
    fork(live_a_while)
    Flight.for_child = for_child
    os.wait()
    for number in range(30):
        os.waitpid(fork(lambda: instant(f"child {number}")), 0)
    tell(); hear()
    for _ in range(4):
        fork(lambda: (tell(*(p["message"] for p in forksafe_prof.status()["problems"])), signal.pause()))
        hear()
    hear()
    """
    parent = lab.start(IMPORTS + program, env=configure(lab, 'flight = "10m"\nflight_size = "4.5MB"'))
    victim = int(parent.hear())

    def has_a_claim():
        seen_ns, keep_ns = memoryview((lab.home / "flight/index").read_bytes()).cast("Q")[13:15]
        return keep_ns - seen_ns > 50 * 10**9

    wait_for(has_a_claim)
    os.kill(victim, signal.SIGKILL)
    parent.hear()
    trace, result = snapshot(lab)
    assert {parent.pid, victim} < set(trace.processes)
    assert len(trace.processes) == 4 and trace.find(name="child 29")
    assert "newer ones needed their rings" in result["notes"][0]

    problems = [parent.tell() or parent.hear() for _ in range(4)]
    assert problems[:3] == [""] * 3 and "live workers have all 4 rings" in problems[3]
    assert any("raise flight_size" in note for note in snapshot(lab)[1]["notes"])
    assert sum(path.stat().st_blocks * 512 for path in lab.home.glob("flight/*")) <= 4_500_000


def test_the_config_file_turns_it_on_and_off_and_a_deleted_ring_comes_back(lab):
    program = """
    with span("always"):
        while wanted := hear():
            wait_for(lambda: forksafe_prof.status()["flight"] == float(wanted))
            tell()
        forksafe_prof.stop()
        is_mapped = os.environ["FSPROF_DIR"] + "/" in open("/proc/self/maps").read()
        tell(len(os.listdir("/proc/self/task")), is_mapped)
    """
    worker = lab.start(IMPORTS + program, env=configure(lab, ""))

    def set_to(text, seconds):
        configure(lab, text)
        worker.tell(seconds)
        worker.hear()

    set_to("", 0)
    assert not lab.home.exists() and "no flight recorder has run" in lab.fsprof("snapshot", code=1).stderr
    set_to('flight = "10m"', 600)
    shutil.rmtree((lab.home / "flight").rename(lab.home / "doomed"))  # or a new ring could come halfway
    await_sample(lab, worker.pid, "hear")
    assert [span["name"] for span in snapshot(lab)[0].spans()] == ["always"]
    set_to("flight = false", 0)
    assert snapshot(lab)[0].processes[worker.pid]["reason"] == "its flight recorder was turned off"
    set_to("flight = 60", 60)
    worker.tell("")
    assert worker.hear() == "1 False"
    assert "no flight recorder matches" in lab.fsprof("snapshot", "--job", "other", code=1).stderr


def test_after_a_chroot_a_worker_keeps_its_ring_and_nothing_is_made_in_the_new_root(lab):
    program = """
    from forksafe_prof._worker import lifecycle
    flight = lifecycle.current_worker().flight
    os.chroot("jail")
    wait_for(flight._ring.is_lost)
    set_role("so that the settings are looked at again")
    instant("jailed")
    if not os.fork():
        tell(*(problem["name"] for problem in forksafe_prof.status()["problems"]))
        os._exit(0)
    os.wait()
    """
    (lab.folder / "jail").mkdir()
    done = lab.spawn(*unshared("--mount"), lab.python, lab.script(IMPORTS + program), env=FLIGHT).finish()
    assert os.listdir(lab.folder / "jail") == [] and done.stdout == "flight\n"
    assert snapshot(lab)[0].find(name="jailed")


def test_each_way_to_ask_for_it_and_bad_values(lab):
    program = lab.script("""
        import forksafe_prof
        status = forksafe_prof.status()
        tell(status["state"], status["flight"], *(problem["message"] for problem in status["problems"]))
    """)

    def run(**env):
        done = lab.spawn(lab.python, program, env=env).finish()
        return done.stdout.strip() + done.stderr

    assert run(FSPROF_FLIGHT="30s") == "armed 30.0"
    assert run(FSPROF_FLIGHT="30s", FSPROF="0") == run(FSPROF_FLIGHT="off") == "off 0"
    assert run(**configure(lab, "flight = 5") | {"FSPROF_FLIGHT": "0"}) == "armed 0"
    assert "FSPROF_FLIGHT is ignored: 'soon' is not a duration" in run(FSPROF_FLIGHT="soon")
    done = lab.fsprof("run", "--flight", "30s", "--", lab.python, program)
    assert (done.stdout, done.stderr) == ("armed 30.0\n", "")
    assert "longest past" in lab.fsprof("run", "--flight", "2h", "--", "true", code=2).stderr
    limited = lab.spawn(
        "sh", "-c", 'ulimit -f 100; exec "$@"', "sh", lab.python, program, env=FLIGHT
    ).finish()
    assert limited.stdout == "armed 0 the flight recorder is not running: File too large\n"


def test_workers_that_vanished_before_a_reboot_are_named_once_the_job_runs_again(lab):
    lab.home.mkdir(0o700)
    shutil.unpack_archive(ROOT / "tests/samples/flight-v1.zip", lab.home)
    (old_job,) = {process["job"] for process in snapshot(lab)[1]["processes"]}
    program = lab.start("tell(0); hear()", env=FLIGHT)
    program.hear()
    trace, result = snapshot(lab)
    assert list(trace.processes) == [program.pid]
    (note,) = result["notes"]
    assert "another boot" in note and f"--job {old_job}" in note
    assert {process["job"] for process in snapshot(lab, "--job", old_job)[1]["processes"]} == {old_job}


def test_a_window_that_reaches_back_before_the_boot_reports_no_shortage(lab):
    program = lab.start("tell(0); hear()", env=FLIGHT)
    program.hear()
    trace, result = snapshot(lab, "--last", f"{time.monotonic() + 3600:.0f}s")
    assert list(trace.processes) == [program.pid] and result["notes"] == []


def test_a_snapshot_under_way_is_not_offered_to_recover(lab):
    """Its window began before its owner did."""
    older = "import time; time.sleep(0.1); tell(0); hear()"  # by more than /proc rounds a process's start
    lab.start(older, env=FLIGHT).hear()
    out = lab.run("""
        import os
        from forksafe_prof._control.local.snapshot import take_snapshot
        from forksafe_prof._spool import owner, selection
        take_snapshot(os.environ["FSPROF_DIR"], selection.Selection(), "past.json")
        tell(len(owner.left_behind(os.environ["FSPROF_DIR"])))
    """)
    assert out == "0\n" and len(lab.spools()) == 1


def test_a_stored_ring_gives_all_that_its_stored_trace_held_and_damage_is_named(lab):
    samples = ROOT / "tests/samples"
    lab.home.mkdir(0o700)
    shutil.unpack_archive(samples / "flight-v1.zip", lab.home)
    now, then = snapshot(lab)[0], Trace(samples / "trace-v1-flight.json.gz")
    assert {event.get("cat") for event in then.events} >= {
        "user_annotation",
        "python_sample",
        "counter",
        "fork",
    }
    found = {json.dumps(event, sort_keys=True) for event in now.events}
    assert [event for event in then.events if json.dumps(event, sort_keys=True) not in found] == []
    for pid, process in then.processes.items():
        assert process.items() <= now.processes[pid].items()

    ring = (lab.home / "flight/1.ring").read_bytes()
    for name, data in {
        "2": ring[:100],
        "3": b"text" * 2000,
        "4": ring[:8] + b"\x63" + ring[9:],
        "5": b"",
    }.items():
        (lab.home / f"flight/{name}.ring").write_bytes(data)
    (lab.home / "flight/1.ring").chmod(0o600)
    (lab.home / "flight/1.ring").write_bytes(ring[:4096] + b"\xff" * 4 + ring[4100:])
    trace, result = snapshot(lab)
    notes = " ".join(result["notes"])
    assert all(
        text in notes for text in ("2.ring is cut short", "3.ring is not a ring", "4.ring is from a newer")
    )
    assert len(trace.processes) == 2 and any(
        "ring is damaged" in p["reason"] for p in trace.processes.values()
    )
