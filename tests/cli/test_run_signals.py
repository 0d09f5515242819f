"""Under `fsprof run`, the job gets each signal as often as it would alone."""

import contextlib
import ctypes
import os
import pty
import re
import signal
import subprocess
from signal import SIGCONT, SIGHUP, SIGINT, SIGRTMIN, SIGSTOP, SIGTERM, SIGTSTP
from types import SimpleNamespace

import psutil
import pytest

from forksafe_prof._cli.running import relay
from forksafe_prof._cli.running.linux import SI_QUEUE, Signal
from tests.cli.runs import LAST, Listener, Run, has_pending, run_argv, state
from tests.control.dynolog.peers import unshared
from tests.support import shipped, wait_for

# Callers. Each starts `fsprof run` as its child, and tells of every signal and change that it sees.
SCRIPT = """
    import os, signal, subprocess, sys
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGUSR1, lambda *_: tell("the caller got it"))
    subprocess.run(sys.argv[1:])
"""
SHELL = """
    import ctypes, os, subprocess, sys
    def die_with_parent(): ctypes.CDLL(None).prctl(1, 9)
    job = subprocess.Popen(sys.argv[1:], process_group=0, preexec_fn=die_with_parent)
    while os.WIFSTOPPED(status := os.waitpid(job.pid, os.WUNTRACED)[1]):
        tell("stopped by", os.WSTOPSIG(status))
    tell("ended with", os.waitstatus_to_exitcode(status))
"""
ECHO = """
    import os
    tell(os.getpid(), os.getppid())
    while line := hear():
        tell(line)
"""


def one_by_one(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):  # a helper that exists only while the job is stopped
            os.kill(pid, number)


WAYS = {
    "to fsprof alone": lambda run, number: os.kill(run.front, number),
    "to the group": lambda run, number: os.killpg(run.front, number),
    "to everyone, the oldest first": lambda run, number: one_by_one(run.everyone(), number),
    "to everyone, the newest first": lambda run, number: one_by_one(run.everyone()[::-1], number),
    "to the command alone": lambda run, number: os.kill(run.command, number),
}


@pytest.mark.parametrize("first", ["", "os.setpgid(0, 0)", "os.setsid()"])
def test_a_signal_arrives_once_however_it_is_sent(lab, first):
    run = Listener(lab, first)
    for way, send in WAYS.items():
        send(run, SIGTERM)
        assert run.heard() == [SIGTERM], way
        for _ in range(3):
            send(run, SIGRTMIN)
        assert run.heard(3) == [SIGRTMIN] * 3, way


@pytest.mark.parametrize("way", ["to fsprof alone", "to the group"])
def test_every_signal_that_can_be_caught_arrives_once(lab, way):
    run = Listener(lab, "wanted.add(signal.SIGCONT)")
    # SIGCONT and the stops undo each other, so it goes apart.
    for numbers in (sorted(signal.valid_signals() - {signal.SIGKILL, SIGSTOP, SIGCONT, LAST}), [SIGCONT]):
        for number in numbers:
            WAYS[way](run, number)
        assert sorted(run.heard(len(numbers))) == numbers


def test_a_sender_that_is_held_up_halfway_causes_no_second_signal(lab):
    """The sender has one thread. Pytest has more, and would be seen asleep if it had to wait for the GIL."""
    sender = """
        import os, signal, sys, time
        first, *others = map(int, sys.argv[1:])
        os.kill(first, signal.SIGTERM)
        until_s = time.monotonic() + 0.3
        while time.monotonic() < until_s:
            pass  # from outside, this looks the same as waiting for a core
        for pid in others:
            os.kill(pid, signal.SIGTERM)
    """
    run = Listener(lab)
    for pids in (run.everyone(), [*(each.pid for each in run.helpers()), run.command, run.front]):
        lab.run(sender, *pids)
        assert run.heard() == [SIGTERM]


def test_a_sender_that_never_rests_is_not_waited_for_for_ever(lab):
    run = Listener(lab, env=shipped("signal"))
    lab.start(f"import os\nos.kill({run.front}, {SIGTERM})\nwhile True: pass")
    assert run.running.hear() == str(SIGTERM)


def test_a_signal_to_fsprof_and_at_once_to_the_group_is_one_as_from_timeout(lab):
    run = Listener(lab)
    os.kill(run.front, SIGTERM)
    while has_pending(run.front):
        pass
    os.killpg(run.front, SIGTERM)
    assert run.heard() == [SIGTERM]


def test_a_signal_to_fsprof_is_not_taken_for_the_one_to_the_group_before_it(lab):
    run = Listener(lab)
    subprocess.run(["sh", "-c", f"kill -TERM -{run.front}"], check=True)
    assert run.running.hear() == str(SIGTERM)
    wait_for(lambda: not has_pending(run.front))
    os.kill(run.front, SIGTERM)
    assert run.heard() == [SIGTERM]


def test_a_signal_sent_by_name_arrives_once(lab):
    run = Listener(lab)
    family = [psutil.Process(pid) for pid in run.everyone()]
    by_words = ("forksafe_prof", "forksafe_prof run -o t.json", r"program0\.py", "python")
    for pattern, text in [
        *((pattern, lambda process: " ".join(process.cmdline())) for pattern in by_words),
        ("python", psutil.Process.name),
    ]:
        one_by_one([process.pid for process in family if re.search(pattern, text(process))], SIGTERM)
        assert run.heard() == [SIGTERM], pattern


def test_a_queued_signal_keeps_its_value(lab):
    run = Listener(lab, "tell('ready'); tell(signal.sigwaitinfo({signal.SIGRTMIN}).si_status)")
    assert ctypes.CDLL(None).sigqueue(run.front, SIGRTMIN, ctypes.c_long(42)) == 0
    assert run.running.hear() == "42"


def test_a_command_that_has_left_its_callers_group_gets_none_of_that_groups_signals(lab):
    run = Listener(lab, "os.setsid()", caller=(lab.python, lab.script(SCRIPT)))
    os.killpg(run.running.pid, SIGTERM)
    assert run.heard(0) == []


def test_a_command_that_signals_its_own_group_hears_that_once(lab):
    assert Listener(lab, "os.kill(0, signal.SIGTERM)").heard() == [SIGTERM]


def test_a_signal_for_the_commands_parent_reaches_our_caller(lab):
    program = lab.script("import os, signal; os.kill(os.getppid(), signal.SIGUSR1)")
    done = lab.start(SCRIPT, *run_argv(lab, lab.python, program)).finish()
    assert done.stdout == "the caller got it\n"


def test_ctrl_c_and_a_hang_up_arrive_once(lab):
    keyboard, terminal = pty.openpty()
    take_terminal = ("sh", "-c", f'exec "$@" <>{os.ttyname(terminal)}', "-")
    with open(keyboard, "wb", 0) as keys, open(terminal):
        run = Listener(lab, caller=take_terminal)
        for key, number in ((b"\x03", SIGINT), (b"\x1c", signal.SIGQUIT), (b"\x1a", SIGTSTP)):
            keys.write(key)
            assert run.heard() == [number]
    assert run.heard() == [SIGHUP]  # the kernel sends it to the session's leader alone


@pytest.mark.parametrize("wrapper", [(), ("timeout", "1h")])
def test_a_command_that_makes_its_own_group_can_still_read_the_terminal(lab, wrapper):
    program = lab.script("import os, sys\nif not sys.argv[1:]: os.setpgid(0, 0)\nsys.exit(int(input()))")
    keyboard, terminal = pty.openpty()
    take_terminal = ("sh", "-c", f'exec "$@" <>{os.ttyname(terminal)} >/dev/null', "-")
    with open(keyboard, "wb", 0) as keys, open(terminal):
        keys.write(b"7\n")
        lab.spawn(*take_terminal, *run_argv(lab, *wrapper, lab.python, program, *wrapper)).finish(7)


def test_ctrl_z_with_no_shell_to_undo_it_does_not_stop_a_command_in_its_own_group(lab):
    """As under `ssh -t` or `docker run -it`, where the kernel discards it for the bare command."""
    keyboard, terminal = pty.openpty()
    take_terminal = ("sh", "-c", f'exec "$@" <>{os.ttyname(terminal)} >/dev/null', "-")
    program = lab.script("""
        import os, signal, sys
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
        input()
        open("has the terminal", "w").close()
        wait_for(lambda: signal.SIGTSTP in signal.sigpending())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
        sys.exit(7)
    """)
    with open(keyboard, "wb", 0) as keys, open(terminal):
        keys.write(b"\n")
        running = lab.spawn(*take_terminal, *run_argv(lab, lab.python, program))
        wait_for((lab.folder / "has the terminal").exists)
        # After the front's SIGCONT, which would discard a pending Ctrl-Z.
        wait_for(lambda: state(running.pid) == "S")
        keys.write(b"\x1a")
        running.finish(7)


def test_a_sigcont_that_comes_as_fsprof_is_about_to_stop_is_not_lost(lab):
    """It is sent at the front's fifth fork, of the helper that watches a stopped job."""
    lab.at_start_up(
        "forks = iter(range(9))\n"
        "os.register_at_fork(before=lambda: next(forks) == 4 and os.system('kill -CONT $PPID'))\n"
    )
    program = lab.script("import os, signal; os.kill(os.getpid(), signal.SIGSTOP); raise SystemExit(7)")
    lab.spawn(*run_argv(lab, lab.python, program)).finish(7)


def test_the_reports_of_a_flood_of_signals_are_not_settled_one_at_a_time(monkeypatch):
    """That takes quadratic time, during which no other signal is passed on."""
    me, inside, outside, looked_at = os.getpid(), -1, -2, []
    report = Signal(signal.SIGRTMAX, SI_QUEUE, inside, signal.SIGUSR1)
    batches = iter([[report] * 100])
    queue = SimpleNamespace(take=lambda timeout_ns: next(batches, []))
    monkeypatch.setattr(relay, "_HOLD_NS", 0)
    monkeypatch.setattr(relay, "_is_awake", looked_at.append)
    flooded = relay.Relay(queue, SimpleNamespace(pid=me, exit_code=None), inside, outside, lambda _: False)
    flooded.step(None)
    assert flooded.is_idle() and looked_at.count(inside) == 1


def test_the_caller_sees_the_job_stop_and_can_continue_it(lab):
    run = Run(lab, ECHO, caller=(lab.python, lab.script(SHELL)))
    ways = list(WAYS.values())
    alone, group, everyone, _, command = ways
    for stop, number, resume in [
        *((way, SIGTSTP, way) for way in ways),
        (group, SIGSTOP, alone),
        (everyone, SIGSTOP, group),
        (command, SIGSTOP, command),
    ]:
        stop(run, number)
        assert run.running.hear() == f"stopped by {number}"
        wait_for(lambda: state(run.command) == "T")
        resume(run, SIGCONT)
        # Until it has ended the helper that watched the stopped job, it is not ready for the next stop.
        wait_for(lambda: state(run.front) != "T" and len(run.helpers()) == 3)
        run.running.tell("running")
        assert run.running.hear() == "running"
    os.kill(run.command, SIGSTOP)
    assert run.running.hear() == f"stopped by {SIGSTOP}"
    os.kill(run.command, signal.SIGKILL)
    assert run.running.hear() == "ended with -9"


@pytest.mark.parametrize("how", ["traced", "idle", "untraced"])
def test_what_the_caller_ignores_or_blocks_stays_so(lab, how):
    caller = lab.script("""
        import os, signal, sys
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD, signal.SIGTSTP, signal.SIGRTMIN):
            signal.signal(number, signal.SIG_IGN)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGRTMAX})
        os.kill(os.getpid(), signal.SIGUSR1)
        os.execvp(sys.argv[1], sys.argv[1:])
    """)
    probe = ("grep", "-E", "^(SigBlk|SigIgn|ShdPnd)", "/proc/self/status")
    run = (lab.python, "-m", "forksafe_prof", "run", *(["--idle"] if how == "idle" else []), "--")
    env = {"FSPROF_DIR": caller} if how == "untraced" else {}
    bare = lab.spawn(lab.python, caller, *probe).finish().stdout
    assert lab.spawn(lab.python, caller, *run, *probe, env=env).finish().stdout == bare


@pytest.mark.parametrize("send", ["os.kill(os.getpid(), {})", "os.kill(0, {})"])
@pytest.mark.parametrize("forks_before", [0, 3])
def test_a_signal_before_the_command_has_started_ends_the_run(lab, send, forks_before):
    lab.at_start_up(
        f"forks = iter(range(9))\n"
        f"os.register_at_fork(before=lambda: next(forks) == {forks_before} and {send.format(SIGINT)})\n"
    )
    done = lab.spawn(*run_argv(lab, "touch", "ran")).finish(-SIGINT)
    assert not (lab.folder / "ran").exists() and lab.spools() == [] and "Traceback" not in done.stderr


def test_ctrl_c_while_fsprof_is_still_loading_ends_it_by_that_signal(lab):
    lab.at_start_up(
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'psutil' and "
        f"os.kill(os.getpid(), {SIGINT}))\n"
    )
    assert lab.spawn(*run_argv(lab, "true")).finish(-SIGINT).stderr == ""


def test_as_pid_1_it_passes_on_signals_reaps_orphans_and_gives_the_status(lab):
    program = lab.script("""
        import os, signal
        if (child := os.fork()) == 0:
            os.fork()
            os._exit(0)
        os.waitpid(child, 0)
        tell(os.getppid())
        hear()
    """)
    container = lab.spawn(*unshared("--pid", "--fork", "--mount-proc"), *run_argv(lab, lab.python, program))
    assert container.hear() == "1"
    (front,) = psutil.Process(container.pid).children()
    wait_for(lambda: len(front.children()) == 4)  # the command and our helpers
    front.terminate()
    assert container.process.wait() == 128 + SIGTERM
    assert "program0.py" in lab.trace("t.json").roles()
