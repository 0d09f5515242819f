"""start(), stop(), status(), trace() and fork_guard()."""

import json

import pytest

import forksafe_prof
from tests.programs import Puppet
from tests.support import shipped

FOOTPRINT = """
    import os, sys
    def footprint():
        return sorted(os.listdir("/proc/self/task")), sorted(os.listdir("/proc/self/fd")), dict(os.environ)
    before = footprint()
"""


def test_a_plain_import_starts_nothing_and_stop_leaves_nothing(lab):
    lab.start_daemon()
    lab.run(
        FOOTPRINT
        + """
    import forksafe_prof as fp
    assert footprint() == before and fp.status()["state"] == "off"
    for _ in range(3):
        fp.start(), fp.start()
        wait_for(lambda: fp.status()["connected"])
        assert len(footprint()[0]) == 2 and os.environ["FSPROF"] == "1"
        fp.stop(), fp.stop()
        assert footprint() == before and fp.status()["state"] == "off"
    with fp.trace("t.json"):
        assert fp.status()["state"] == "recording"
    assert footprint() == before
    """
    )


def test_fsprof_0_turns_everything_off(lab):
    program = """
    import forksafe_prof.auto, forksafe_prof as fp
    with fp.trace("t.json"), fp.span("s"), fp.fork_guard():
        assert footprint() == before and fp.status()["state"] == "off"
    """
    lab.run(FOOTPRINT + program, env={"FSPROF": "0"})
    assert not (lab.folder / "t.json").exists() and not lab.home.exists()


def test_an_armed_program_with_no_daemon_is_silent_and_creates_nothing(lab):
    status = json.loads(
        lab.run("import json, forksafe_prof; tell(json.dumps(forksafe_prof.status()))", env={"FSPROF": 1})
    )
    assert (status["state"], status["connected"], status["problems"]) == ("armed", False, [])
    assert not lab.home.exists()


@pytest.mark.parametrize(
    ("env", "job"),
    [
        ({"FSPROF_JOB": "mine", "SLURM_JOB_ID": "7"}, "mine"),
        ({"SLURM_JOB_ID": "7"}, "7"),
        ({}, "program0-{pid}"),
    ],
)
def test_the_job_id(lab, env, job):
    puppet = Puppet(lab, env)
    assert puppet("fp.status()['job']") == job.format(pid=puppet.pid)


def test_trace_names_descendants_that_are_not_armed(lab):
    output = lab.run("""
        import subprocess, sys, forksafe_prof as fp
        options = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-c", "print(flush=True); input()"], **options) as early:
            early.stdout.readline()
            with subprocess.Popen(["cat"], bufsize=0, **options) as cat:
                cat.stdin.write(b"\\n"), cat.stdout.readline()  # Popen returns before the exec is over
                with fp.trace("t.json") as result:
                    pass
            early.communicate(b"\\n")
        assert len(result.processes) == 3
        tell(early.pid, cat.pid)
    """)
    early, cat = (lab.trace("t.json").processes[int(pid)] for pid in output.split())
    assert (early["outcome"], cat["outcome"]) == ("skipped", "skipped")
    assert "not armed" in early["reason"] and "not a Python process" in cat["reason"]


def test_trace_is_written_when_its_block_raises_and_not_by_a_child_that_leaves_the_block(lab):
    program = """
        import os, sys, forksafe_prof as fp
        try:
            with fp.trace("t.json"):
                os.chdir("/")
                if os.fork() == 0:
                    fp.instant("child")
                    sys.exit()
                os.wait()
                fp.instant("parent")
                raise KeyError
        except KeyError:
            pass
    """
    lab.run(program)
    assert [event["name"] for event in lab.trace("t.json").find(ph="i")] == ["child", "parent"]


def test_trace_inside_another_capture_is_busy_and_disturbs_nothing(lab):
    outer = lab.record("import forksafe_prof as fp\nwith fp.trace('inner.json'): fp.instant('mark')")
    (inner,) = lab.trace("inner.json").processes.values()
    assert inner["outcome"] == "busy"
    assert len(outer.find(name="mark")) == 1


@pytest.mark.parametrize(
    ("path", "options", "named"),
    [
        ("no/t.json", {}, "does not exist"),
        ("t.txt", {}, "t.txt"),
        ("t.json", {"rat": 1}, "rat"),
        ("t.json", {"rate": 0}, "rate: 0"),
    ],
)
def test_trace_refuses_bad_arguments_before_anything_is_recorded(tmp_path, path, options, named):
    with pytest.raises(forksafe_prof.FsprofError, match=named):
        forksafe_prof.trace(tmp_path / path, **options)
    assert list(tmp_path.iterdir()) == []


GUARDED = """
    import os, threading, warnings, forksafe_prof.auto, forksafe_prof as fp
    from forksafe_prof._worker.fork.hooks import protocol
    warnings.simplefilter("ignore")
    state, inside, forked = [], threading.Event(), threading.Event()
    def user(until):
        with fp.fork_guard():
            state.append("half")
            inside.set()
            wait_for(until)
            state.append("whole")
    def fork_and_tell(until):
        threading.Thread(target=user, args=[until]).start()
        inside.wait()
        if os.fork() == 0:
            tell(*state)
            os._exit(0)
        forked.set()
        os.wait()
        tell(*(problem["name"] for problem in fp.status()["problems"]))
"""


def test_a_fork_waits_for_a_guarded_block(lab):
    program = GUARDED + "    fork_and_tell(until=lambda: protocol.guard._writers)"
    assert lab.run(program) == "half whole\n\n"


def test_a_fork_goes_ahead_past_the_deadline_and_says_so(lab):
    program = GUARDED + "    fork_and_tell(until=forked.is_set)"
    assert lab.run(program, env=shipped("fork")) == "half\nfork-overrun\n"
