"""fsprof doctor"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import click

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.config_file import ConfigFile
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.settings import is_switched_off
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._cli import options, terminal
from forksafe_prof._cli.doctor_gpu import check_gpu
from forksafe_prof._control.daemon.remote import Daemon, listening_pid
from forksafe_prof._control.dynolog import doctor as kineto_variable
from forksafe_prof._control.local.discovery import find_python_processes
from forksafe_prof._native import core
from forksafe_prof._spool import owner

_PTH_PROBE = "import sys; m = sys.modules.get('forksafe_prof'); print(m.status()['state'] if m else 'off')"
_FORK_PROBE = """
import os, sys, forksafe_prof
with forksafe_prof.trace(sys.argv[1]):
    if (pid := os.fork()) == 0:
        with forksafe_prof.span("in the child"):
            os._exit(0)
    os.waitpid(pid, 0)
print(pid)
"""


class CheckResult(NamedTuple):
    status: str  # ok, warning or failed
    message: str


@click.command("doctor")
@options.json_option
def command(as_json: bool) -> None:
    """Check the installation, and say why something does not work. Exits 1 if a check fails."""
    directory = fsprof_dir.locate()
    checks: dict[str, Callable[[str], Iterator[CheckResult]]] = {
        "python": _python,
        "pth": _pth,
        "directory": _directory,
        "config": _config,
        "daemon": _daemon,
        "workers": _workers,
        "spools": _spools,
        "fork": _fork,
        "kineto": _kineto,
        "gpu": lambda directory: iter([CheckResult(*check_gpu(directory))]),
    }
    rows = []
    for name, check in checks.items():
        try:
            for result in check(directory):
                rows.append((name, *result))
        except (FsprofError, OSError, subprocess.TimeoutExpired) as error:
            rows.append((name, "failed", describe(error)))
    healthy = all(status != "failed" for _, status, _ in rows)
    if as_json:
        found = [dict(zip(("name", "status", "message"), row, strict=True)) for row in rows]
        terminal.print_json({"ok": healthy, "checks": found}, sys.stdout)
    else:
        terminal.print_table(("CHECK", "STATUS", "DETAILS"), rows, sys.stdout)
    sys.exit(0 if healthy else 1)


def _probe(directory: str, code: str, *args: str, armed: bool = False) -> str:
    environment = os.environ | {"FSPROF": "1" if armed else "", "FSPROF_DIR": directory}
    done = subprocess.run(
        [sys.executable, "-c", code, *args], env=environment, capture_output=True, text=True, timeout=30
    )
    if done.returncode or not done.stdout or "forksafe_prof: " in done.stderr:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise FsprofError(last_line or f"the test program ended with status {done.returncode}")
    return done.stdout.split()[-1]


def _python(directory: str) -> Iterator[CheckResult]:
    yield CheckResult("ok", f"{sys.version.split()[0]} at {sys.executable}")
    features_off = core.features_off()
    if "arming" in features_off:
        raise FsprofError(features_off["arming"])
    if fault := core.try_reader():
        features_off.setdefault("stacks", f"no stack can be read: {fault}")
    for reason in features_off.values():
        yield CheckResult("warning", reason)
    if is_switched_off():
        yield CheckResult("warning", "FSPROF=0 is set, which turns everything off in jobs started from here")


def _pth(directory: str) -> Iterator[CheckResult]:
    if "arming" in core.features_off():
        return  # the first check has said why no interpreter is armed
    if _probe(directory, _PTH_PROBE, armed=True) == "off":
        raise FsprofError(
            "FSPROF=1 does not arm a new interpreter, so spawned workers would be missed: "
            "forksafe_prof.pth is not in site-packages. Install with pip, not through PYTHONPATH or --target"
        )
    yield CheckResult("ok", "FSPROF=1 arms a new interpreter")


def _directory(directory: str) -> Iterator[CheckResult]:
    fsprof_dir.prepare(directory)
    fsprof_dir.socket_path(directory)
    yield CheckResult("ok", f"{directory} is yours and writable")
    if os.path.realpath(directory).startswith("/dev/shm/"):
        yield CheckResult("warning", "spools in /dev/shm take space that DataLoader workers need")


def _config(directory: str) -> Iterator[CheckResult]:
    config = ConfigFile()
    if config.error:
        raise FsprofError(f"{config.error}. Running workers keep their last good settings")
    yield CheckResult("ok", config.path or "FSPROF_CONFIG is not set, so the defaults apply")


def _daemon(directory: str) -> Iterator[CheckResult]:
    if listening_pid(directory) is None:
        yield CheckResult("ok", "not running; `fsprof trace` and `fsprof ps` start it")
        return
    with Daemon(directory) as daemon:
        pid = daemon.status()["pid"]
        workers = [worker for worker in daemon.poll(SECOND_NS) if worker["state"] != "exited"]
    yield CheckResult("ok", f"process {pid} answers, and knows {len(workers)} workers")
    troubles: dict[str, list[str]] = {}
    for worker in workers:
        problems = [text for name, text in worker.items() if name.startswith("problem.")]
        for text in [worker["reason"]] if worker["state"] == "unresponsive" else problems:
            troubles.setdefault(text, []).append(worker["pid"])
    for text, pids in troubles.items():
        yield CheckResult("warning", f"worker {terminal.shorten(', '.join(pids), 60)}: {text}")


def _workers(directory: str) -> Iterator[CheckResult]:
    python_processes = [process for process in find_python_processes(directory, set()) if process.directory]
    yield CheckResult(
        "ok",
        f"{sum(process.is_ours for process in python_processes)} processes are armed with this FSPROF_DIR",
    )
    for other in sorted(
        {process.directory for process in python_processes if process.directory and not process.is_ours}
    ):
        pids = ", ".join(str(process.pid) for process in python_processes if process.directory == other)
        yield CheckResult("warning", f"process {terminal.shorten(pids, 60)} uses another FSPROF_DIR, {other}")


def _kineto(directory: str) -> Iterator[CheckResult]:
    warnings = kineto_variable.warnings(find_python_processes(directory, set()))
    yield from [CheckResult("warning", text) for text in warnings] or [
        CheckResult("ok", "KINETO_USE_DAEMON is not set")
    ]


def _spools(directory: str) -> Iterator[CheckResult]:
    if left := owner.left_behind(directory):
        yield CheckResult(
            "warning", f"{len(left)} captures were never exported; `fsprof recover` writes their traces"
        )
    else:
        yield CheckResult("ok", "none was left behind")


def _fork(directory: str) -> Iterator[CheckResult]:
    with tempfile.TemporaryDirectory() as folder:
        child = int(_probe(directory, _FORK_PROBE, f"{folder}/trace.json"))
        with open(f"{folder}/trace.json", encoding="utf-8") as file:
            events = json.load(file)["traceEvents"]
    if not any(event["name"] == "in the child" and event["pid"] == child for event in events):
        raise FsprofError("a forked child's span did not reach the trace")
    yield CheckResult("ok", "a forked child's span reached a trace")
