"""One run's folder, FSPROF_DIR and processes. Every wait in the harness goes through it, to catch hangs."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from stress import libc, watchdog
from stress.clock import PollingClock
from stress.tally import Tally

_ROOT = Path(__file__).parent.parent
_MOST_PROCESSES = 100
_START_S = 60  # for an interpreter to start and import what it needs, PyTorch included
_DAEMON_FILES = ("daemon.sock", "daemon.lock", "daemon.log")


class Abandoned(Exception):
    """The run cannot go on. The reason has been counted."""


@dataclass(frozen=True)
class RunOptions:
    hang_s: float  # with no progress
    limit_s: float  # in all
    traces_calls: bool
    is_timed: bool  # being late is a failure too, so the run needs a quiet machine


class Supervisor:
    """It treats every descendant of this process as part of its run, so a process has one at a time."""

    def __init__(self, folder: Path, tally: Tally, options: RunOptions) -> None:
        self.folder = folder
        self.home = folder / "home"
        self.tally = tally
        self.options = options
        self.clock = PollingClock()
        self.job: subprocess.Popen[bytes] | None = None
        self._job_env: dict[str, str] = {}
        self._progressed = self._looked = 0.0
        self._ledger_size = 0
        self._started: list[subprocess.Popen[bytes]] = []
        self._daemons: list[subprocess.Popen[bytes]] = []
        # With no cached bytecode, every new interpreter would spend its short life compiling.
        foreign = ("FSPROF", "SLURM_", "PYTHONWARNINGS", "PYTHONDONTWRITEBYTECODE")
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self._env |= {"FSPROF_DIR": str(self.home), "STRESS_FOLDER": str(folder), "PYTHONFAULTHANDLER": "1"}
        self.home.mkdir(0o700)
        for name in ("ledger", "stderr", "tools.log"):
            (folder / name).touch()

    def _spawn(self, *arguments: object, **env: str) -> subprocess.Popen[bytes]:
        with open(self.folder / "tools.log", "ab") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=self._env | env,
                cwd=_ROOT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    def fsprof(self, *arguments: object, **env: str) -> subprocess.Popen[bytes]:
        command, *rest = arguments
        flags = ("--python", "calls") if self.options.traces_calls and command in ("run", "trace") else ()
        return self._spawn("-m", "forksafe_prof", command, *flags, *rest, **env)

    def configure(self, lines: str) -> None:
        """Adds to the config file of the job that starts next."""
        self._job_env["FSPROF_CONFIG"] = path = str(self.folder / "config.toml")
        with open(path, "a") as file:
            print(lines, file=file)

    def make_forks_wait(self) -> None:
        """Unless timed: a stall then causes no overrun, and a fork that waits in vain is caught as a hang."""
        if not self.options.is_timed:
            self.configure('fork_deadline = "60s"')

    def start_job(self, module: str, *arguments: str, mode: str, **env: str) -> None:
        env |= self._job_env
        program = ("-m", f"stress.job.{module}", *arguments)
        if mode == "whole":
            output = self.folder / "whole.json"
            self.job = self.fsprof("run", "-o", output, "--", sys.executable, *program, **env)
        else:
            self.job = self._spawn(*program, FSPROF="0" if mode == "off" else "1", **env)
        self.note_progress(_START_S)

    def finish_job(self, patience_s: float = 0) -> None:
        job, self.job = self.job, None
        assert job
        self.note_progress(patience_s)
        if status := self.finish(job):
            self.give_up("crashes", f"the job's parent ended with {status}")

    def finish(self, process: subprocess.Popen[bytes]) -> int:
        self.wait(lambda: process.poll() is not None)
        return process.returncode

    def start_daemon(self) -> None:
        log = self.folder / "tools.log"
        daemon = self.fsprof("daemon")
        self._daemons.append(daemon)
        self.note_progress(_START_S)
        greeting = f"daemon {daemon.pid} is listening".encode()
        self.wait(lambda: daemon.poll() is not None or greeting in log.read_bytes())

    def daemons(self) -> list[psutil.Process]:
        """Also those that a command started."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if "forksafe_prof daemon" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill_daemons(self) -> None:
        running = self.daemons()
        self._daemons = [own for own in self._daemons if all(own.pid != other.pid for other in running)]
        for daemon in running:
            with contextlib.suppress(psutil.Error):
                daemon.kill()
        self.wait(lambda: not any(map(watchdog.is_running, running)))

    def processes(self) -> list[psutil.Process]:
        return [child for child in psutil.Process().children(recursive=True) if watchdog.is_running(child)]

    def mark(self, name: str) -> None:
        (self.folder / name).touch()

    def has(self, name: str) -> bool:
        return os.path.lexists(self.folder / name)

    def await_marker(self, name: str) -> int:
        """Returns the pid of the process that left it."""
        self.wait(lambda: self.has(name))
        self.note_progress()
        return int(os.readlink(self.folder / name))

    def is_capturing(self) -> bool:
        """Workers find a capture by this file."""
        return any(self.home.glob("*.capture"))

    def has_joined(self, pid: int) -> bool:
        """It has a file in the spool of the capture that is under way."""
        with contextlib.suppress(FileNotFoundError):  # the command has just removed the spool
            return any(self.home.glob(f"spools/*/{pid}-*.seg"))
        return False

    def note_progress(self, patience_s: float = 0) -> None:
        """For work that writes nothing to the ledger. What comes next may take `patience_s` longer."""
        self._progressed = self.clock.now_s + patience_s

    def wait(self, condition: Callable[[], object], timeout_s: float = float("inf")) -> bool:
        deadline = self.clock.now_s + timeout_s
        while not condition():
            if self.clock.now_s >= deadline:
                return False
            self._watch()
            self.clock.pause()
        return True

    def _watch(self) -> None:
        now = self.clock.now_s
        if self.job and self.job.poll() is not None:
            self.give_up("crashes", f"the job's parent ended early, with {self.job.returncode}")
        if now - self._looked < 0.5:
            return
        self._looked = now
        size = (self.folder / "ledger").stat().st_size
        if size != self._ledger_size:
            self._ledger_size, self._progressed = size, max(now, self._progressed)
        if now - self._progressed > self.options.hang_s:
            self._hang(f"nothing has happened for {self.options.hang_s:g} s")
        if now > self.options.limit_s:
            self._hang(f"the run is past its limit of {self.options.limit_s:g} s")
        if (live := len(psutil.Process().children(recursive=True))) > _MOST_PROCESSES:
            self.give_up("leaked_processes", f"{live} processes at once")

    def _hang(self, why: str) -> None:
        self.check_output()  # before the dumps are mixed in
        logs = [self.folder / "stderr", self.folder / "tools.log", *self.home.glob("daemon.log")]
        self.tally.miss("hangs", f"{why}\n{watchdog.dump_stacks(self.processes(), logs)}")
        raise Abandoned

    def give_up(self, kind: str, why: str) -> None:
        self.tally.miss(kind, why)
        self.check_output()
        raise Abandoned

    def check_output(self) -> None:
        """The job must print nothing, and our own tools must not crash."""
        lines = (self.folder / "stderr").read_text(errors="replace").splitlines()
        warned = [line for line in lines if "is multi-threaded, use of" in line]
        self.tally.miss("fork_warnings", "".join(warned[:1]), len(warned))
        self.tally.miss("stderr_lines", "\n".join(lines[:40]), len(lines))
        for log in (self.folder / "tools.log", *self.home.glob("daemon.log")):
            text = log.read_text(errors="replace")
            for sign in ("Traceback (most recent", "Fatal Python error"):
                self.tally.miss("crashes", text[text.find(sign) :][:3000], text.count(sign))
        for daemon in self._daemons:
            if (daemon.poll() or 0) < 0:
                self.tally.miss("crashes", f"the daemon ended with {daemon.returncode}")

    def check_leftovers(self) -> None:
        """Once the job has ended. multiprocessing's helpers take a moment to notice that."""
        self.note_progress(5)
        self.kill_daemons()
        self.wait(lambda: not self.processes(), timeout_s=3)
        left = self.processes()
        self.tally.miss("leaked_processes", f"pids {[process.pid for process in left]}", len(left))
        files = [path for path in self.home.iterdir() if path.name not in (*_DAEMON_FILES, "spools")]
        files += self.home.glob("spools/*")
        self.tally.miss("leaked_files", " ".join(str(f.relative_to(self.home)) for f in files), len(files))

    def close(self) -> None:
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.005)
        for started in self._started:
            started.wait()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


@contextlib.contextmanager
def opened(tally: Tally, options: RunOptions) -> Iterator[Supervisor]:
    """The folder of a run that failed is kept, with its ledger, logs and traces."""
    libc.adopt_orphans()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    began = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="fsprof-stress-", dir="/tmp"))  # a socket's path is limited
    supervisor = Supervisor(folder, tally, options)
    try:
        with contextlib.suppress(Abandoned):
            yield supervisor
    finally:
        supervisor.close()
        tally.seconds = time.monotonic() - began
        if tally.passed:
            shutil.rmtree(folder)
        else:
            tally.kept_folder = str(folder)
