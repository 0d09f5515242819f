"""What happens to the command, and to the trace, when a part of `fsprof run` is killed or cannot work."""

import contextlib
import json
import os
import shlex
import signal

import psutil
import pytest

from tests.cli.runs import Run, run_argv, state
from tests.cli.test_cli import make_bad_home
from tests.control.dynolog.peers import unshared
from tests.support import wait_for

JOB = """
    import os, sys, forksafe_prof as fp
    exec("".join(sys.argv[1:]))
    fp.instant("before")
    tell(os.getpid(), os.getppid())
    hear()
    fp.instant("after")
    sys.exit(7)
"""
SHOW_VARIABLES = ("sh", "-c", "echo ran $FSPROF $FSPROF_RUN $FSPROF_JOB; exit 7")


def in_place_of(lab, function, code):
    """Has `fsprof run` evaluate `code` where it would call this function of the exporter's."""
    lab.at_start_up(
        f"if 'forksafe_prof' in sys.orig_argv:\n"
        f"    from forksafe_prof._cli import summary\n"
        f"    from forksafe_prof._control.local.resources import ResourceMonitor\n"
        f"    {function} = lambda *args, **options: {code}\n"
    )


def recover_as_told(lab, stderr):
    (line,) = stderr.splitlines()
    _, *args = shlex.split(line.partition("get it with: ")[2])
    lab.fsprof(*args, "-o", "t.json")
    return lab.trace("t.json")


@pytest.mark.parametrize("first", ["", "os.setsid()", "import ctypes; ctypes.CDLL(None).prctl(1, 0)"])
def test_sigkill_ends_the_command_and_all_of_ours_and_the_trace_can_be_recovered(lab, first):
    run = Run(lab, JOB, first)
    everyone = run.everyone()
    run.running.process.kill()
    wait_for(lambda: not any(map(state, everyone)))
    lab.fsprof("recover", "-o", "t.json")
    assert len(lab.trace("t.json").find(name="before")) == 1


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigkill_ends_the_rest_of_the_commands_own_group_only_if_it_was_sent_to_our_group(lab, send):
    run = Run(lab, JOB, "os.setpgid(0, 0)\nif not os.fork(): tell(hear()); os._exit(0)")
    (child,), helpers = psutil.Process(run.command).children(), run.helpers()
    send(run.front, signal.SIGKILL)
    wait_for(lambda: not any(state(pid) for pid in (run.command, *(each.pid for each in helpers))))
    if send is os.kill:
        run.running.tell("still here")
        assert run.running.hear() == "still here"
    wait_for(lambda: not state(child.pid))


def test_sigkill_of_a_stopped_run_leaves_none_of_ours_behind(lab):
    run = Run(lab, JOB)
    everyone = run.everyone()
    os.kill(run.front, signal.SIGSTOP)  # first, since it continues any helper that it sees stop
    os.killpg(run.front, signal.SIGSTOP)
    wait_for(lambda: sum(state(pid) == "T" for pid in everyone) == 4)  # all but the witness outside the group
    run.running.process.kill()
    wait_for(lambda: not any(map(state, everyone)))


def test_the_command_dies_with_us_even_if_our_helpers_died_first(lab):
    run = Run(lab, JOB)
    for helper in run.helpers():
        helper.kill()
    run.running.process.kill()
    wait_for(lambda: not state(run.command))


def test_a_killed_exporter_costs_neither_the_command_nor_its_events(lab):
    run = Run(lab, JOB)
    exporter = run.exporter()
    exporter.kill()
    wait_for(lambda: not exporter.is_running())
    run.running.tell()
    said = run.running.finish(7).stderr
    assert "signal 9" in said
    trace = recover_as_told(lab, said)
    assert [len(trace.find(name=name)) for name in ("before", "after")] == [1, 1]


@pytest.mark.parametrize(
    ("function", "code", "cause"),
    [
        ("ResourceMonitor.measure_if_due", "1 / 0", "ZeroDivisionError"),
        ("summary.finish", "bytes(1 << 60)", "out of memory"),
        ("summary.finish", "__import__('ctypes').string_at(0)", "Segmentation fault"),
    ],
)
def test_a_crash_of_ours_is_named_and_hides_nothing(lab, function, code, cause):
    in_place_of(lab, function, code)
    run = Run(lab, JOB, env={"PYTHONFAULTHANDLER": None})
    wait_for(lambda: function == "summary.finish" or len(run.helpers()) == 2)
    run.running.tell()
    said = run.running.finish(7).stderr
    assert cause in said and "fsprof recover" in said
    (lab.site / "sitecustomize.py").write_text("")
    assert len(recover_as_told(lab, said).find(name="after")) == 1


@pytest.mark.parametrize(
    ("send", "number", "exit_code"),
    [(os.kill, signal.SIGINT, 7), (os.killpg, signal.SIGINT, 7), (os.kill, signal.SIGKILL, -9)],
)
def test_an_export_that_is_interrupted_or_killed_leaves_the_recording(lab, send, number, exit_code):
    in_place_of(
        lab, "summary.finish", "[time.sleep(0.01) for _ in iter(lambda: open('began', 'w').close(), 0)]"
    )
    run = Run(lab, JOB)
    everyone = run.everyone()
    run.running.tell()
    wait_for((lab.folder / "began").exists)
    send(run.front, number)
    said = run.running.finish(exit_code).stderr
    assert said.startswith("fsprof: interrupted") == (number == signal.SIGINT) and said.count("\n") <= 1
    wait_for(lambda: not any(map(state, everyone)))
    assert len(lab.spools()) == 1


def test_only_the_command_holds_the_callers_descriptors(lab):
    run = Run(lab, JOB, caller=("sh", "-c", 'exec "$@" 7>&1', "-"))
    callers = {os.readlink(f"/proc/{run.command}/fd/{number}") for number in (0, 1, 7)}

    def is_callers(pid, number):
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(f"/proc/{pid}/fd/{number}") in callers

    # The command can start before the last of ours has closed all of its own.
    ours = {*run.everyone()} - {run.command}
    wait_for(lambda: not any(is_callers(pid, number) for pid in ours for number in (0, 1, 7)))


@pytest.mark.parametrize(("command", "exit_code"), [(("sh", "-c", "exit 7"), 7), (("nonesuch",), 127)])
def test_a_stderr_that_cannot_be_written_does_not_change_the_exit_status(lab, command, exit_code):
    caller = ("sh", "-c", 'exec "$@" 2>/dev/full', "-")
    lab.spawn(*caller, *run_argv(lab, *command), env={"PYTHONUNBUFFERED": None}).finish(exit_code)


def test_a_run_inside_a_run_passes_the_status_and_does_not_blame_the_installation(lab):
    inner = (lab.python, "-m", "forksafe_prof", "run", "-o", "inner.json", "--")
    said = lab.spawn(*run_argv(lab, *inner, lab.python, "-c", "exit(7)")).finish(7).stderr
    assert "it was recording another capture" in said and "installed" not in said


@pytest.mark.parametrize("redirections", ["7</dev/null", "<&- 2>&-"])
def test_the_command_has_just_the_descriptors_that_it_would_have_had(lab, redirections):
    caller, probe = ("sh", "-c", f'exec "$@" {redirections}', "-"), ("ls", "/proc/self/fd")
    bare = lab.spawn(*caller, *probe).finish().stdout
    assert lab.spawn(*caller, *run_argv(lab, *probe)).finish().stdout == bare
    assert lab.spools() == []


def test_our_helpers_are_neither_in_the_trace_nor_in_ps(lab):
    lab.at_start_up(
        "from forksafe_prof._spool.descendants import DescendantScan as Scan\n"
        "Scan.scan = lambda self, scan=Scan.scan: (scan(self), open('scanned', 'w').close())\n"
    )
    run = Run(lab, JOB)
    assert list(lab.ps()) == [run.command]
    ours = [word for pid in run.everyone() if pid != run.command for word in ("--pid", pid)]
    assert "not armed" not in lab.fsprof("ps", *ours, "--job", "none").stderr
    wait_for((lab.folder / "scanned").exists)
    run.running.tell()
    run.running.finish(7)
    assert list(lab.trace("t.json").processes) == [run.command]


def assert_untraced(done, cause):
    (line,) = done.stderr.splitlines()
    assert done.stdout == "ran\n" and "runs untraced" in line and cause in line


@pytest.mark.parametrize(
    "kind", ["belongs to uid", "is read-only", "written by other users", "is not a folder"]
)
def test_with_a_bad_fsprof_dir_the_command_runs_untraced(lab, kind):
    env = {"FSPROF_DIR": make_bad_home(lab, kind)}
    assert_untraced(lab.spawn(*run_argv(lab, *SHOW_VARIABLES), env=env).finish(7), kind)


def test_with_a_full_disk_the_command_runs_untraced(lab):
    lab.home.mkdir()
    fill = f"mount -t tmpfs -o size=64k,mode=700 none {lab.home} && head -c 64k /dev/zero >{lab.home}/all"
    caller = (*unshared("--mount"), "sh", "-c", f'{fill} && exec "$@"', "-")
    assert_untraced(lab.spawn(*caller, *run_argv(lab, *SHOW_VARIABLES)).finish(7), str(lab.home))


def test_a_write_of_ours_over_the_size_limit_does_not_kill_the_command(lab):
    caller = ("sh", "-c", 'ulimit -f 1; exec "$@"', "-")
    argv, env = run_argv(lab, *SHOW_VARIABLES), {"PYTHONDONTWRITEBYTECODE": 1}
    assert_untraced(lab.spawn(*caller, *argv, env=env).finish(7), "File too large")


@pytest.mark.parametrize("forks_allowed", [0, 3])
def test_if_we_cannot_fork_the_command_runs_once_and_untraced(lab, forks_allowed):
    lab.at_start_up(
        "def refuse(): raise BlockingIOError(11, 'no more processes')\n"
        f"forks = iter([os.fork] * {forks_allowed} + [refuse])\n"
        "os.fork = lambda: next(forks)()\n"
    )
    assert_untraced(lab.spawn(*run_argv(lab, *SHOW_VARIABLES)).finish(7), "no more processes")
    assert lab.spools() == []


@pytest.mark.parametrize("flags", [["--no-gpu"], ["--min-call", "0"]])
def test_an_option_that_turns_something_off_asks_for_a_capture_like_any_other(lab, flags):
    done = lab.fsprof("run", "--flight", "5s", "--json", *flags, "--", lab.python, "-c", "")
    assert json.loads(done.stderr)["files"]
