"""What goes wrong around a capture costs data at most, and the result says what and why."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from forksafe_prof._control.daemon.remote import listening_pid
from tests.programs import Puppet, capture, end_capture
from tests.support import shipped, wait_for


def suspend(pid):
    os.kill(pid, signal.SIGSTOP)
    process = psutil.Process(pid)
    wait_for(lambda: all(psutil.Process(t.id).status() == psutil.STATUS_STOPPED for t in process.threads()))


@pytest.mark.parametrize("fault", ["killed", "stopped", "restarted"])
def test_a_capture_outlives_its_daemon(lab, fault):
    daemon, puppet = lab.start_daemon(), Puppet(lab)
    lab.env |= shipped("round")
    command = capture(lab)
    puppet("recording(), mark('before')")
    if fault == "stopped":
        suspend(daemon.pid)
    else:
        daemon.process.kill()
        daemon.finish(None)
    if fault == "restarted":
        lab.start_daemon()
    puppet("os.waitpid(child('mark(\"child\")'), 0), mark('after')")
    assert [span["name"] for span in end_capture(lab, command).spans()] == ["before", "child", "after"]
    puppet.finish()


def test_a_daemon_that_does_not_answer_is_named_with_the_cure(lab):
    suspend(lab.start_daemon().pid)
    assert "fsprof daemon --stop" in lab.fsprof("ps", code=1, env=shipped("daemon")).stderr
    lab.fsprof("daemon", "--stop")
    assert listening_pid(str(lab.home)) is None


def test_workers_stop_by_themselves_when_the_cli_is_killed_and_recover_gives_the_trace(lab):
    puppet = Puppet(lab)
    command = capture(lab)
    puppet("recording(), mark('kept', 1000)")
    command.process.kill()
    wait_for(lambda: puppet("fp.status()['state'], len(os.listdir('/proc/self/task'))") == ["armed", 2])
    assert "had ended" in lab.fsprof("recover", "-o", "t.json").stdout
    assert len(lab.trace("t.json").spans(name="kept")) == 1000
    assert lab.spools() == [] and not list(lab.home.glob("*.capture"))


@pytest.mark.parametrize("registered", [True, False])
def test_a_stopped_worker_is_named_and_the_others_are_traced(lab, registered):
    healthy, stopped = Puppet(lab), Puppet(lab)
    if registered:
        lab.ps()
    suspend(stopped.pid)
    assert lab.ps()[stopped.pid]["state"] == "unresponsive"
    command = capture(lab)
    healthy("recording()")
    processes = end_capture(lab, command, code=3).processes
    assert processes[healthy.pid]["outcome"] == "traced"
    assert (processes[stopped.pid]["outcome"], processes[stopped.pid]["reason"]) == (
        "unresponsive",
        "it is stopped",
    )


def test_a_worker_that_is_killed_keeps_its_events_and_is_no_failure(lab):
    puppet = Puppet(lab)
    command = capture(lab)
    puppet("recording(), mark('kept', 5000), (open_span := fp.span('open')).__enter__() and 0")
    puppet.running.process.kill()
    puppet.running.finish(None)
    trace = end_capture(lab, command)
    assert [span["args"]["number"] for span in trace.spans(name="kept")] == list(range(5000))
    assert trace.spans(name="open")[0]["args"] == {"fsprof.unfinished": True}
    assert trace.processes[puppet.pid]["outcome"] == "exited"


def test_the_second_of_two_captures_is_told_busy_and_the_first_is_whole(lab):
    taken, free = Puppet(lab), Puppet(lab)
    first = capture(lab, "--pid", taken.pid, output="first.json")
    first_id = taken("recording()")
    assert lab.ps()[taken.pid]["state"] == "recording"
    second = capture(lab)
    free("recording()")
    lab.ps()  # every worker has now looked at the second capture
    taken("mark('during')")
    processes = end_capture(lab, second, code=3).processes
    assert (processes[taken.pid]["outcome"], processes[free.pid]["outcome"]) == ("busy", "traced")
    assert first_id in processes[taken.pid]["reason"]
    assert len(end_capture(lab, first, output="first.json").spans(name="during")) == 1


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [("RLIMIT_NOFILE", 0, "Too many open files"), ("RLIMIT_FSIZE", 0, "File too large")],
)
def test_at_a_resource_limit_events_are_counted_and_recording_resumes(lab, limit, value, reason):
    trace = lab.record(
        f"""
        import os, resource, signal, forksafe_prof as fp
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        before = resource.getrlimit(resource.{limit})
        resource.setrlimit(resource.{limit}, ({value}, before[1]))
        for _ in range(1000):
            fp.instant("mark")
        if os.fork() == 0:
            fp.instant("mark")
            os._exit(0)
        assert os.wait()[1] == 0
        resource.setrlimit(resource.{limit}, before)
        spool = f"{{fp.status()['directory']}}/spools/{{fp.status()['capture']}}"
        wait_for(lambda: fp.instant("later") or any(name.endswith("-0-1.seg") for name in os.listdir(spool)))
        fp.instant("later")
        """,
        *("--python", "off"),
    )
    parent, child = trace.processes.values()
    assert 0 < 1000 - len(trace.find(name="mark")) <= parent["dropped"]
    assert reason in parent["reason"] and reason in child["reason"] and child["outcome"] == "failed"
    assert trace.find(name="later")


def test_with_no_thread_to_be_had_spans_are_still_recorded(lab):
    program = """
        import ctypes, os, forksafe_prof as fp
        wait_for(lambda: len(os.listdir("/proc/self/task")) == 3)  # with the monitor and the sampler
        # No thread can get a stack of this size. Unlike RLIMIT_NPROC, that holds for root too.
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
        assert libc.pthread_setattr_default_np(attributes) == 0
        if os.fork():
            assert os.wait()[1] == 0
        assert [problem["name"] for problem in fp.status()["problems"]] == ["thread-start"]
        fp.instant("mark")
    """
    trace = lab.record(program)
    parent, child = trace.processes.values()
    assert {event["pid"] for event in trace.find(name="mark")} == {parent["pid"], child["pid"]}
    assert "cannot start a thread" in child["collectors"]["python"]


def test_a_worker_of_another_protocol_version_is_named_and_runs_on(lab):
    lab.start_daemon()
    worker = lab.start("""
        import forksafe_prof as fp
        from forksafe_prof._spool import messages
        messages.VERSION += 1
        fp.start()
        tell(wait_for(lambda: fp.status()["problems"])[0]["message"])
        wait_for(lambda: fp.status()["capture"])
        tell(fp.instant("mark"))
        hear()
    """)
    assert "protocol version 1, not 2" in worker.hear()
    assert "protocol version 2, not 1" in lab.ps()[worker.pid]["reason"]
    command = capture(lab)
    worker.hear()  # it found the control file by itself
    assert len(end_capture(lab, command).find(name="mark")) == 1
    assert worker.finish().stderr == ""


def test_a_command_refuses_a_daemon_of_another_protocol_version(lab):
    daemon = lab.start(
        """
        from forksafe_prof._spool import messages
        from forksafe_prof._cli.main import main
        messages.VERSION += 1
        main()
    """,
        "daemon",
    )
    wait_for(lambda: "is listening" in daemon.stderr)
    said = lab.fsprof("trace", code=1).stderr
    assert "protocol version 2, not 1" in said and "fsprof daemon --stop" in said
    lab.fsprof("daemon", "--stop")
    daemon.finish()


def test_a_spool_whose_removal_was_cut_short_goes_with_the_next_capture(lab):
    lab.home.mkdir(0o700)
    (lab.home / "spools/.removed-old").mkdir(parents=True)
    (lab.home / "spools/.removed-old/1-1-0-0.seg").touch()
    lab.record("pass")
    assert os.listdir(lab.home / "spools") == []


def test_an_idle_worker_keeps_no_mapping_of_a_capture_that_has_ended(lab):
    puppet = Puppet(lab)
    puppet("__import__('gc').disable()")
    command = capture(lab)
    puppet("recording()")
    assert "/spools/" in Path(f"/proc/{puppet.pid}/maps").read_text()
    end_capture(lab, command)
    wait_for(lambda: "/spools/" not in Path(f"/proc/{puppet.pid}/maps").read_text())
