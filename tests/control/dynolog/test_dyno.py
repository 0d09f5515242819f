"""`dyno` drives the daemon."""

import contextlib
import json
import os
import re
import socket
import struct
import time

import psutil
import pytest

from forksafe_prof._base.errors import UsageError
from forksafe_prof._control.dynolog.capture.task_runner import TaskRunner
from forksafe_prof._control.dynolog.protocol import paths
from forksafe_prof._control.dynolog.server.tasks import CaptureTask
from tests.control.dynolog.peers import (
    POOL,
    WINDOW_MS,
    framed,
    gputrace,
    start_daemon,
    start_pool,
    unshared,
    use_private_sockets,
)
from tests.programs import Puppet, capture, end_capture
from tests.support import wait_for
from tests.windows import SAMPLE, await_reading, await_records, run_out
from tests.worker.collectors.test_steps import LOOP

STATUS = framed('{"fn":"getStatus"}')
LONG = "ACTIVITIES_DURATION_SECS=600"


def traces_in(lab):
    return sorted(path.name for path in lab.folder.glob("*.json*"))


def test_a_request_gives_a_trace_for_a_parent_and_each_forked_worker(lab, dyno):
    pids = start_pool(lab, 2)
    lists = f'"activityProfilersTriggered":{pids},"eventProfilersBusy":0,"eventProfilersTriggered":[]'
    expected = f'{{"activityProfilersBusy":0,{lists},"processesMatched":{pids}}}'.replace(" ", "")
    assert dyno.send(gputrace("trace.json")) == framed(expected)
    length_us = run_out(await_records(lab.home, pids))
    dyno.wait_for_files("trace.json", pids)
    assert traces_in(lab) == sorted(f"trace_{pid}.json" for pid in pids)
    for pid in pids:
        trace = lab.trace(f"trace_{pid}.json")
        assert {span["args"]["pid"] for span in trace.spans(name="work")} == {pid}
        assert trace.data["fsprof"]["duration_us"] == length_us
        assert "ops" in trace.processes[pid]["collectors"]
    wait_for(lambda: not psutil.Process(dyno.daemon.pid).children())
    assert lab.spools() == [] and not list(lab.folder.glob("*/staging-*"))


def test_the_other_calls_get_dynologs_replies(dyno):
    trace = '{"fn": "setKinetOnDemandRequest", "config": ""'
    failed = '{"status":"failed with exception = '
    for call, reply in {
        '{"fn":"getStatus"}': '{"status":1}',
        '{"fn":"getVersion"}': '{"version":"0.6.0"}',
        '{"fn": "dcgmProfPause", "duration_s": 300}': '{"status":false}',
        '{"fn":"dcgmProfResume"}': '{"status":false}',
        '{"fn": "dcgmProfPause"}': '{"status":"failed"}',
        trace + "}": '{"status":"failed"}',
        trace + ', "pids": [], "job_id": "7"}': failed + 'job_id must be a whole number"}',
    }.items():
        assert dyno.send(framed(call)) == framed(reply)
    for call in ('{"fn": "x"}', '{"a": 1}', "{x", "", "[" * 100_000):
        assert dyno.send(framed(call)) == b""


def test_matching_goes_by_slurm_job_and_ancestry(lab, dyno):
    plain = start_pool(lab, 2, env={"FSPROF_JOB": 77})
    slurm = start_pool(lab, 1, env={"SLURM_JOB_ID": 4242, "FSPROF_JOB": "mine"})
    for asked, matched in [
        ({}, plain),
        ({"pids": []}, plain),
        ({"job": 4242}, slurm),
        ({"job": 77}, []),
        ({"pids": [plain[0]]}, plain),
        ({"pids": [os.getpid()]}, plain),
        ({"pids": [0, plain[2]]}, [plain[2]]),
        ({"pids": [slurm[0]]}, []),
    ]:
        reply = dyno.gputrace("t.json", limit=0, **asked)
        assert (sorted(reply["processesMatched"]), reply["activityProfilersTriggered"]) == (
            sorted(matched),
            [],
        )


def test_the_limit_leaves_the_rest_free_and_a_stop_keeps_what_was_recorded(lab, dyno):
    parent = Puppet(lab)
    parent("connected()")
    child = max(parent("child('connected(), tell(0), signal.pause()')"), int(parent.running.hear()))
    reply = dyno.gputrace("first.json", LONG, limit=1)
    assert (reply["processesMatched"], reply["activityProfilersTriggered"]) == (
        [parent.pid, child],
        [parent.pid],
    )
    assert reply["notes"] == ["1 of the matches get no trace: raise --process-limit"]
    parent("recording(), mark('kept')")
    assert lab.ps()[child]["state"] == "armed"
    reply = dyno.gputrace("second.json", limit=1)
    assert (reply["activityProfilersBusy"], reply["activityProfilersTriggered"]) == (1, [child])
    run_out(await_records(lab.home, [child], SAMPLE))
    dyno.wait_for_files("second.json", [child])
    assert dyno.gputrace("third.json", limit=1)["activityProfilersTriggered"] == [child]
    run_out(await_records(lab.home, [child], SAMPLE))
    dyno.wait_for_files("third.json", [child])
    lab.fsprof("daemon", "--stop")
    dyno.wait_for_files("first.json", [parent.pid])
    assert lab.trace(f"first_{parent.pid}.json").spans(name="kept")
    assert len(traces_in(lab)) == 3


def test_children_born_in_the_window_get_the_room_that_the_limit_leaves(lab, dyno):
    parent = Puppet(lab)
    parent("connected()")
    dyno.gputrace("t.json.gz", LONG, "REQUEST_TRACE_ID=mine", limit=2)
    first, second = parent("recording(), [os.waitpid(child('mark(\"new\")'), 0)[0] for _ in 'ab']")[1]
    await_reading(lab, parent.pid)
    dyno.daemon.process.kill()  # its child still finishes
    wait_for(lambda: re.search(f"process {second}: .*leaves no room", dyno.daemon.stderr))
    assert traces_in(lab) == sorted(f"t_{pid}.json.gz" for pid in (parent.pid, first))
    trace = lab.trace(f"t_{first}.json.gz")
    assert trace.spans(name="new") and trace.data["trace_id"] == "mine"


@pytest.mark.skipif(os.geteuid() != 0, reason="another user would need a uid of its own in the container")
def test_workers_in_a_container_go_by_their_pids_outside(lab, dyno):
    container = lab.spawn(*unshared("--pid", "--fork", "--mount-proc"), lab.python, lab.script(POOL), 1)
    inside = list(map(int, container.hear().split()))
    outside = [process.pid for process in psutil.Process(container.pid).children(recursive=True)]
    assert dyno.gputrace("t.json", pids=[container.pid])["activityProfilersTriggered"] == outside
    run_out(await_records(lab.home, inside))
    for path, pid in zip(dyno.wait_for_files("t.json", outside), inside, strict=True):
        assert lab.trace(path).spans(name="work", pid=pid)


def test_a_worker_in_another_capture_is_busy(lab, dyno):
    puppet = Puppet(lab)
    command = capture(lab)
    puppet("connected(), recording()")
    reply = dyno.gputrace("t.json")
    assert (reply["activityProfilersBusy"], reply["activityProfilersTriggered"]) == (1, [])
    end_capture(lab, command)


def test_iterations_are_rounded_up_and_a_start_time_is_kept(lab, dyno):
    job = lab.start(LOOP, 0.005)
    job.hear()
    wait_for(lambda: lab.ps()[job.pid]["state"] == "armed")
    steps = ("PROFILE_START_ITERATION=0", "PROFILE_START_ITERATION_ROUNDUP=50", "ACTIVITIES_ITERATIONS=3")
    dyno.gputrace("steps.json", *steps, limit=1)
    (path,) = dyno.wait_for_files("steps.json", [job.pid])
    numbers = [int(step["name"].partition("#")[2]) for step in lab.trace(path).steps()]
    assert [number % 50 for number in numbers] == [0, 1, 2]

    start_ms = time.time_ns() // 10**6 + 2000
    window = (
        f"PROFILE_START_TIME={start_ms}",
        f"ACTIVITIES_DURATION_MSECS={WINDOW_MS}",
        "ACTIVITY_TYPES=kernel,hpu_op",
    )
    reply = dyno.gputrace("timed.json", *window, limit=1, on=["PROFILE_WITH_FLOPS"])
    assert "PROFILE_WITH_FLOPS has no effect on armed processes" in reply["notes"]
    assert "ACTIVITY_TYPES: armed processes do not record hpu_op" in reply["notes"]
    run_out(await_records(lab.home, [job.pid]))
    trace = lab.trace(*dyno.wait_for_files("timed.json", [job.pid]))
    assert trace.data["baseTimeNanoseconds"] // 10**6 >= start_ms - 1
    assert not trace.samples() and "ops" not in trace.processes[job.pid]["collectors"]


def test_a_start_time_that_the_daemon_accepted_is_not_refused_by_its_child(lab, monkeypatch):
    monkeypatch.setenv("KINETO_ONDEMAND_TRACE_DIR", str(lab.folder))
    text, said = f"PROFILE_START_TIME={time.time_ns() // 10**6 - 11_000}", []
    TaskRunner(
        str(lab.home), CaptureTask(text, 0, 0, 0, folders={"7": "/"}), bool, pytest.fail, said.append
    ).run()
    assert said == ["process 7 has no trace: it, or the capture, ended before it could record"]


def test_a_bad_value_or_path_refuses_the_whole_request(lab, dyno):
    pids = start_pool(lab, 1)
    (lab.folder / "real").mkdir()
    (lab.folder / "link").symlink_to("real")
    (lab.folder / "precious").write_text("mine")
    (lab.folder / f"linked_{pids[1]}.json").symlink_to("precious")
    (lab.folder / f"folder_{pids[1]}.json").mkdir()
    (lab.folder / f"settings_{pids[1]}.json").write_text('{"schemaVersion": 2, "lr": 0.1}')
    os.mkfifo(lab.folder / f"pipe_{pids[1]}.json")
    before = sorted(lab.folder.rglob("*"))
    for args, why in [
        (["t.json", "ACTIVITIES_DURATION_MSECS=1s"], "line 2: ACTIVITIES_DURATION_MSECS: '1s' is not"),
        (["/no-such-folder/t.json"], "it is not under"),
        (["/tmp-no-such-folder/t.json"], "it is not under"),
        ([f"{lab.folder}/real/../t.json"], "'..' is not allowed"),
        (["link/t.json"], "'link' is a symbolic link"),
        (["missing/t.json"], "No such file or directory"),
        (["precious"], "must end in .json"),
        (["n" * 300 + ".json"], "too long"),
        (["settings.json"], "is not a trace"),
        *(([f"{name}.json"], "is not a regular file") for name in ("linked", "folder", "pipe")),
    ]:
        reply = dyno.gputrace(*args)
        assert reply["status"].startswith("failed") and why in reply["status"]
        assert reply["processesMatched"] == reply["activityProfilersTriggered"] == []
        assert why in dyno.daemon.stderr
    assert sorted(lab.folder.rglob("*")) == before and not psutil.Process(dyno.daemon.pid).children()


def test_a_link_that_appears_during_the_capture_is_not_followed(lab, dyno):
    puppet = Puppet(lab)
    puppet("connected()")
    (lab.folder / "out").mkdir()
    dyno.gputrace("out/t.json", LONG)
    puppet("recording(), mark('kept')")
    (lab.folder / "out").rename(lab.folder / "elsewhere")
    (lab.folder / "out").symlink_to("elsewhere")
    await_reading(lab, puppet.pid)
    lab.fsprof("daemon", "--stop")
    kept = wait_for(lambda: re.search(r"symbolic link. Its trace is kept as (\S+)", dyno.daemon.stderr))[1]
    assert lab.trace(kept).spans(name="kept") and not list((lab.folder / "elsewhere").iterdir())


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
def test_an_earlier_trace_is_replaced(tmp_path, monkeypatch, name):
    monkeypatch.setenv("KINETO_ONDEMAND_TRACE_DIR", str(tmp_path))
    source, target = tmp_path / "source", tmp_path / name
    for text in ('{"traceEvents": []}', "not a trace"):
        source.write_text(text)
        paths.publish(str(source), str(target))
    with pytest.raises(UsageError, match="is not a trace"):
        paths.check(str(target))
    assert paths.for_process("a.pt.trace.json", 5, "/b") == "/b/a_5.pt.trace.json"


def test_idle_slow_vanished_and_oversized_clients_delay_nobody(dyno):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(dyno.connect()) for _ in range(200)]
        slow, huge, negative = (stack.enter_context(dyno.connect()) for _ in range(3))
        slow.sendall(STATUS[:2])
        huge.sendall(struct.pack("=i", 2**31 - 1))
        negative.sendall(struct.pack("=i", -1))
        for _ in range(20):
            with dyno.connect() as gone:
                gone.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                gone.sendall(STATUS)
        assert dyno.send(STATUS) == framed('{"status":1}')
        assert huge.recv(1) == negative.recv(1) == idle[0].recv(1) == b""
        slow.sendall(STATUS[2:])  # it is still open, so the others were not served by waiting it out
        assert slow.recv(100) == framed('{"status":1}')


def test_the_port_is_off_by_default_and_on_loopback_unless_an_address_is_given(lab):
    sockets = use_private_sockets(lab)
    for flags, allowed in [
        ((), [set()]),
        (("--dynolog", "--dynolog-port", 0), [{"127.0.0.1"}, {"127.0.0.1", "::1"}]),
        (("--dynolog", "--dynolog-port", 0, "--dynolog-address", "127.0.0.2"), [{"127.0.0.2"}]),
    ]:
        daemon = start_daemon(lab, *flags)
        assert {c.laddr.ip for c in psutil.net_connections("inet") if c.pid == daemon.pid} in allowed
        assert (sockets / "dynolog").exists() == bool(flags)
        daemon.process.terminate()
        daemon.finish()
    assert list(sockets.iterdir()) == []


def test_flags_that_contradict_each_other_are_refused(lab):
    use_private_sockets(lab)
    for flags, why in [
        (("--dynolog", "--dynolog-port", 0, "--dynolog-upstream"), "not both"),
        (("--dynolog-port", 0), "go with --dynolog"),
        (("--dynolog-upstream", "--idle-exit", "1m"), "cannot start again"),
    ]:
        assert why in lab.fsprof("daemon", *flags, code=2).stderr


def test_a_taken_port_or_socket_is_named_and_a_stale_socket_is_replaced(lab, dyno):
    other = {"FSPROF_DIR": lab.home.parent / "other"}
    said = lab.fsprof("daemon", "--dynolog", "--dynolog-port", dyno.port, env=other, code=1).stderr
    assert f"port {dyno.port} of 127.0.0.1: it is taken" in said
    said = lab.fsprof("daemon", "--dynolog", "--dynolog-port", 0, env=other, code=1).stderr
    assert f"the socket {dyno.sockets}/dynolog: Address already in use" in said
    assert json.loads(dyno.send(STATUS)[4:]) == {"status": 1}
    dyno.daemon.process.kill()
    dyno.daemon.finish(None)
    start_daemon(lab, "--dynolog", "--dynolog-port", 0)
