"""fsprof run"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from typing import NoReturn

import click

from forksafe_prof._base import fsprof_dir, procfs
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.output import check_output, default_output
from forksafe_prof._base.settings import OPTIONS, Settings, is_switched_off
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._cli import options
from forksafe_prof._cli.summary import CaptureSummary
from forksafe_prof._cli.terminal import say
from forksafe_prof._control.local.resources import ResourceMonitor
from forksafe_prof._native import core
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.descendants import DescendantScan
from forksafe_prof._spool.observed import Observed
from forksafe_prof._spool.selection import Selection
from forksafe_prof._worker.identity import given_job, made_up_job

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PASSED_ON |= {signal.SIGALRM, signal.SIGWINCH}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SI_KERNEL = 0x80
_SCAN_PERIOD_NS = 500 * MS_NS


@click.command("run", context_settings={"allow_interspersed_args": False})
@options.output_options
@options.capture_options
@click.option("--idle", is_flag=True, help="Only arm the command, for a later `fsprof trace`.")
@options.setting_option("flight")
@options.json_option
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=options.FILE)
def command(
    argv: tuple[str, ...],
    output: str | None,
    per_process: bool,
    idle: bool,
    flight: str | None,
    as_json: bool,
    **given: object,
) -> None:
    """Capture a command and all its Python descendants, with no daemon.

    Passes on stdio, signals and the exit status, and writes its own words to stderr only.
    """
    asks_for_capture = bool(output or per_process or any(given.values()))
    keeps_past = flight is not None and Settings().updated({"flight": flight}).flight_ns > 0
    if idle and asks_for_capture:
        raise click.UsageError("--idle records nothing, so it takes no output or capture options")
    if is_switched_off():
        say("FSPROF=0 turns everything off, so the command runs with no capture")
        _become(argv, dict(os.environ))
    directory = fsprof_dir.locate()
    environment = os.environ | {"FSPROF": "1", "FSPROF_DIR": directory}
    if not given_job():
        scripts = [word for word in argv if word.endswith(".py")]
        environment["FSPROF_JOB"] = made_up_job(os.path.basename((scripts or argv)[0]))
    if flight is not None:
        environment[OPTIONS["flight"].variable] = flight
    if idle or (keeps_past and not asks_for_capture):
        _become(argv, environment)

    path = check_output(default_output() if output is None else output)
    capture_id = environment["FSPROF_RUN"] = owner.new_capture_id()
    me = ((os.getpid(), core.now_ns()),)
    selection = Selection(me, run=capture_id, namespace=procfs.pid_namespace())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON | {signal.SIGCHLD})
    capture = owner.begin(
        directory,
        selection,
        options.with_defaults(given),
        path,
        capture_id=capture_id,
        per_process=per_process,
    )
    try:
        # Not posix_spawn, which leaves glibc's own signals ignored in the command.
        child = subprocess.Popen(
            argv,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
        )
    except (OSError, ValueError) as error:
        owner.remove(capture.path)
        _cannot_run(argv, error)
    descendants, monitor = DescendantScan(directory, capture, python_only=True), ResourceMonitor(capture, say)
    try:
        status = _watch(child, capture, descendants, monitor)
    finally:
        owner.end(capture)
    # A failure of ours from here on must not hide how the command ended.
    try:
        observed = Observed()
        observed.programs = monitor.programs.all()
        _write_trace(capture, descendants, observed, path, per_process, as_json)
    except (FsprofError, OSError) as error:
        with contextlib.suppress(OSError):
            say(str(error))
    _end_as(status)


def _watch(
    child: "subprocess.Popen[bytes]", capture: Capture, descendants: DescendantScan, monitor: ResourceMonitor
) -> int:
    scan_ns = core.now_ns() + _SCAN_PERIOD_NS // 5
    while child.poll() is None:
        wake_ns = core.now_ns() + SECOND_NS
        if not capture.has_ended():
            wake_ns = monitor.measure_if_due()
            if (began_ns := core.now_ns()) >= scan_ns:
                with contextlib.suppress(OSError):
                    descendants.scan()
                scan_ns = began_ns + max(_SCAN_PERIOD_NS, 20 * (core.now_ns() - began_ns))
        info = signal.sigtimedwait(_PASSED_ON | {signal.SIGCHLD}, max(wake_ns - core.now_ns(), 0) / SECOND_NS)
        if info and info.si_signo in _PASSED_ON and not _command_has_it(info, child.pid):
            child.send_signal(info.si_signo)
    return child.returncode


def _command_has_it(info: signal.struct_siginfo, pid: int) -> bool:
    """Whether the command got this signal too, so that passing it on would deliver it twice.

    The terminal signals the whole foreground process group, except for a hang-up, which goes to the session
    leader. A signal from the command itself was most likely sent to its whole group.
    """
    if info.si_code == _SI_KERNEL:
        is_hangup_to_leader = info.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
        return not is_hangup_to_leader and os.getpgid(pid) == os.getpgrp()
    return info.si_pid == pid


def _write_trace(
    capture: Capture,
    descendants: DescendantScan,
    observed: Observed,
    path: str,
    per_process: bool,
    as_json: bool,
) -> None:
    while signal.sigtimedwait({signal.SIGINT}, 0):
        pass  # discard a Ctrl-C that was meant for the command; a new one interrupts the export
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    with contextlib.suppress(FileNotFoundError):
        observed.processes = descendants.missing()
        observed.note_survivors(capture)
    summary = CaptureSummary()
    result = summary.export(capture, observed, path, per_process)
    if not any(process.recorded_ns for process in result.processes):
        result.notes.append(
            "no process was recorded; is forksafe-prof installed in the Python that the command uses? "
            "`fsprof doctor` checks this one"
        )
    summary.show(result, as_json, sys.stderr)


def _become(argv: tuple[str, ...], environment: dict[str, str]) -> NoReturn:
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environment)
    except (OSError, ValueError) as error:
        _cannot_run(argv, error)


def _cannot_run(argv: tuple[str, ...], error: Exception) -> NoReturn:
    hint = "; to run a script, put `python` before it" if argv[0].endswith(".py") else ""
    say(f"cannot run {argv[0]!r}: {describe(error)}{hint}")
    sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _end_as(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump of ours would overwrite the command's
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)
