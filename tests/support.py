"""Runs programs and commands as a user would, in fresh interpreters with an FSPROF_DIR of their own."""

import contextlib
import gzip
import importlib.util
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from stress.watchdog import kernel_view
from tests import patience

ROOT = Path(__file__).parent.parent
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
HANG_S = 30  # only ever reached by a hang

# Given to every program: `tell` and `hear` are its half of a handshake with the test.
PRELUDE = """\
import os as _os, sys as _sys, time as _time
def tell(*words): _os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def hear(): return _sys.stdin.readline().strip()
def wait_for(condition):
    while not (result := condition()): _time.sleep(0.002)
    return result
"""


def _tries(timeout_s, clock=time.monotonic):
    """Yields until the time is up. One try counts for a second at most, so a stall cannot use it all."""
    while timeout_s > 0:
        began = clock()
        yield
        timeout_s -= min(clock() - began, 1)


def wait_for(condition, timeout_s=HANG_S):
    """For a state that announces itself no other way. Returns the condition's value."""
    for _ in _tries(timeout_s):
        if result := condition():
            return result
        time.sleep(0.005)
    raise AssertionError("the condition never came true")


def shipped(*waits):
    """An environment in which these waits of patience.py keep the product's own deadlines."""
    assert set(waits) <= {change[0] for change in patience.CHANGES}
    return {"TEST_SHIPPED_DEADLINES": ",".join(waits)}


def require(package):
    """Not importorskip: only the programs are to import these packages."""
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


def within(outer, inner):
    """In time, whatever their rows."""
    return (
        outer["ts"] <= inner["ts"] and inner["ts"] + inner.get("dur", 0) <= outer["ts"] + outer["dur"] + 0.001
    )


_OF_TIMING = re.compile(
    r"it joined .* late|no samples (in its last|for) .*|for .* it was sampled less often.*"
    r"|lines that make system calls may have too much .*"
    # Code that runs generators tears a few looks in a hundred, and one late look is enough for this.
    r"|.* has unsure outer frames: .*"
)


def complaints(process):
    """Its reasons, less those that a busy machine can give any process."""
    return [reason for reason in process["reason"].split("; ") if reason and not _OF_TIMING.fullmatch(reason)]


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


class Trace:
    def __init__(self, path):
        self.path = Path(path)
        data = self.path.read_bytes()
        text = (gzip.decompress(data) if self.path.suffix == ".gz" else data).decode()
        self.data = json.loads(text, parse_constant=_refuse)
        self.events = self.data["traceEvents"]
        self.processes = {process["pid"]: process for process in self.data["fsprof"]["processes"]}

    def find(self, **wanted):
        """Events with these fields, in order of time."""
        found = [e for e in self.events if all(e.get(key) == value for key, value in wanted.items())]
        return sorted(found, key=lambda event: event["ts"])

    def spans(self, **wanted):
        return self.find(cat="user_annotation", **wanted)

    def samples(self, **wanted):
        return self.find(cat="python_sample", **wanted)

    def steps(self, **wanted):
        return [span for span in self.spans(**wanted) if span["name"].startswith("ProfilerStep#")]

    def roles(self):
        return sorted({process["role"] for process in self.processes.values()})

    def track_name(self, event):
        (named,) = self.find(name="thread_name", pid=event["pid"], tid=event["tid"])
        return named["args"]["name"]


class Running:
    """A process that a test started, in a process group of its own."""

    def __init__(self, argv, env, cwd, hang_s=HANG_S):
        self._hang_s = hang_s
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - a pipe could fill and block it
        self.process = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self._unread, self._queued_s = b"", 0

    @property
    def stderr(self):
        return os.pread(self._stderr.fileno(), 1 << 22, 0).decode(errors="replace")

    def _own_time_s(self):
        """Stands still while its main thread waits for a core: to be slow on a crowded machine is no hang."""
        with contextlib.suppress(OSError):  # it has ended, and a child may still hold its output
            self._queued_s = int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[1]) / 1e9
        return time.monotonic() - self._queued_s

    def _hang(self):
        """Says where each thread stands, since a rare hang may not come again."""
        views = ""
        with contextlib.suppress(psutil.Error):
            top = psutil.Process(self.pid)
            views = "".join(map(kernel_view, [top, *top.children(recursive=True)]))
        return TimeoutError(f"process {self.pid} hangs:\n{views}its stderr:\n{self.stderr}")

    def hear(self, timeout_s=None):
        """Its next line of output."""
        while b"\n" not in self._unread:
            tries = _tries(timeout_s or self._hang_s, self._own_time_s)
            if not any(select.select([self.process.stdout], [], [], 1)[0] for _ in tries):
                raise self._hang()
            data = os.read(self.process.stdout.fileno(), 65536)
            assert data, f"it ended with {self.process.wait(HANG_S)}; its stderr:\n{self.stderr}"
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode()

    def tell(self, line="go"):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    def finish(self, code=0, timeout_s=None):
        """Waits for its end, and checks its exit code unless `code` is None."""
        for _ in _tries(timeout_s or self._hang_s, self._own_time_s):
            with contextlib.suppress(subprocess.TimeoutExpired):
                out, _ = self.process.communicate(timeout=1)
                break
        else:
            raise self._hang()
        stdout = (self._unread + out).decode(errors="replace")
        done = subprocess.CompletedProcess(self.process.args, self.process.returncode, stdout, self.stderr)
        assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def close(self):
        # Once it is reaped and its group is empty, the number can be given to a stranger.
        if self.process.returncode is None or not os.path.exists(f"/proc/{self.pid}"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        for file in (self.process.stdin, self.process.stdout, self._stderr):
            with contextlib.suppress(BrokenPipeError):
                file.close()


class Lab:
    """One test's folder, FSPROF_DIR and processes. `env` arguments add variables; None removes one."""

    def __init__(self, folder):
        self.folder = folder
        self._short = Path(tempfile.mkdtemp(prefix="fsprof-test-", dir="/tmp"))  # a socket's path is limited
        self.home = self._short / "home"
        self.site = self._short / "site"  # last on every process's PYTHONPATH
        self.site.mkdir()
        shutil.copy(patience.__file__, self.site / "sitecustomize.py")
        self.python = sys.executable
        foreign = ("FSPROF", "SLURM_", "PYTHONWARNINGS")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.env |= {"FSPROF_DIR": str(self.home), "PYTHONFAULTHANDLER": "1"}
        self.hang_s = HANG_S
        self._started = []

    def at_start_up(self, code):
        """Has every later Python process run this first."""
        with open(self.site / "sitecustomize.py", "a") as file:
            file.write(code)

    def wait_long_for_work(self):
        """For a test that counts on a blocked worker's Python work. Others need that wait to run out."""
        self.at_start_up(
            "from forksafe_prof._worker import lifecycle\n"
            "lifecycle._WORK_WAIT_NS = LONG_NS\n"
            "lifecycle.core.set_work(lifecycle._work, LONG_NS)  # the .pth entry may have armed it\n"
        )

    def script(self, code):
        """Saves a program, after PRELUDE, and returns its path."""
        path = self.folder / f"program{len(list(self.folder.glob('program*.py')))}.py"
        path.write_text(PRELUDE + textwrap.dedent(code), encoding="utf-8")
        return str(path)

    def compile_library(self, code):
        """Builds C code as library.so."""
        headers = f"-I{sysconfig.get_path('include')}"
        command = ["cc", "-shared", "-fPIC", headers, "-xc", "-", "-o", self.folder / "library.so"]
        subprocess.run(command, input=code, text=True, check=True)

    def environment(self, env=None):
        merged = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        folders = filter(None, (merged.get("PYTHONPATH"), str(self.site)))
        return merged | {"PYTHONPATH": os.pathsep.join(folders)}

    def spawn(self, *argv, env=None):
        self._started.append(Running(list(map(str, argv)), self.environment(env), self.folder, self.hang_s))
        return self._started[-1]

    def start(self, code, *args, env=None):
        return self.spawn(self.python, self.script(code), *args, env=env)

    def run(self, code, *args, env=None):
        """Runs a program that must succeed with nothing on stderr. Returns its output."""
        done = self.start(code, *args, env=env).finish()
        assert done.stderr == "", done.stderr
        return done.stdout

    def run_long(self, code, beats):
        """Like `run`, for fixed work that calls tell() this often. Its test has `timeout(0)`: only silence
        counts as a hang."""
        program = self.start(code)
        for _ in range(beats):
            program.hear()
        done = program.finish()
        assert done.stderr == "", done.stderr
        return done.stdout

    def start_fsprof(self, *args, env=None):
        return self.spawn(self.python, "-m", "forksafe_prof", *args, env=env)

    def fsprof(self, *args, code=0, env=None):
        return self.start_fsprof(*args, env=env).finish(code)

    def record(self, program, *flags, code=0, env=None):
        """The trace of a whole program, through `fsprof run`."""
        self.fsprof(
            "run", "-o", "run.json", *flags, "--", self.python, self.script(program), code=code, env=env
        )
        return self.trace("run.json")

    def trace(self, name):
        return Trace(self.folder / name)

    def ps(self):
        return {worker["pid"]: worker for worker in json.loads(self.fsprof("ps", "--json").stdout)}

    def start_daemon(self):
        daemon = self.start_fsprof("daemon")
        wait_for(lambda: "is listening" in daemon.stderr or daemon.process.poll() is not None)
        assert daemon.process.poll() is None, daemon.stderr
        return daemon

    def spools(self):
        return sorted(self.home.glob("spools/*"))

    def close(self):
        for running in self._started:
            running.close()
        if (self.home / "daemon.log").exists():  # a command started one
            self.fsprof("daemon", "--stop", code=None)
            self._started[-1].close()
        shutil.rmtree(self._short)
