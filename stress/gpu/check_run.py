"""Where one GPU check runs its programs, and what it found."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]


class CheckFailed(Exception):
    """The check cannot go on."""


class GpuTrace:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.data = json.loads(path.read_bytes())
        self.processes = {p["pid"]: p for p in self.data.get("fsprof", {}).get("processes", ())}

    def find(self, **wanted: object) -> list[Any]:
        found = [e for e in self.data["traceEvents"] if wanted.items() <= e.items()]
        return sorted(found, key=lambda event: event["ts"])

    def kernels(self) -> dict[str, int]:
        return dict(Counter(event["name"] for event in self.find(cat="kernel")))

    def states(self) -> list[str]:
        return [process["collectors"].get("gpu", "") for process in self.processes.values()]


class CheckRun:
    def __init__(self, folder: Path, home: Path, limit_s: float, is_quick: bool) -> None:
        self.folder = folder
        self.is_quick = is_quick
        self.misses: list[str] = []
        self.figures: dict[str, object] = {}
        self._deadline = time.monotonic() + limit_s
        self._started: list[subprocess.Popen[str]] = []
        self._traces: list[GpuTrace] = []
        path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(_ROOT))))
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("FSPROF")}
        self._env |= {"FSPROF_DIR": str(home), "PYTHONPATH": path, "PYTHONFAULTHANDLER": "1"}

    def expect(self, what: str, found: object, wanted: object = True) -> None:
        if found != wanted:
            self.misses.append(f"{what}: found {found!r:.300}, wanted {wanted!r:.300}")

    def start(self, module: str, *args: object) -> "subprocess.Popen[str]":
        """Its output goes to files, which a child that hangs cannot hold open against us."""
        stem = self.folder / f"program{len(self._started)}"
        with open(f"{stem}.out", "w") as out, open(f"{stem}.err", "w") as err:
            argv = [sys.executable, "-m", module, *map(str, args)]
            places = {"stdin": subprocess.PIPE, "stdout": out, "stderr": err, "cwd": self.folder}
            self._started.append(subprocess.Popen(argv, env=self._env, start_new_session=True, **places))
        return self._started[-1]

    def output(self, process: "subprocess.Popen[str]", ending: str = "out") -> str:
        return (self.folder / f"program{self._started.index(process)}.{ending}").read_text(errors="replace")

    def wait_for_output(self, process: "subprocess.Popen[str]") -> None:
        while not self.output(process):
            if process.poll() is not None or time.monotonic() > self._deadline:
                raise CheckFailed(f"it never got ready: {self.output(process, 'err')[-2000:]}")
            time.sleep(0.02)

    def finish(self, process: "subprocess.Popen[str]", codes: tuple[int, ...] = (0,)) -> str:
        process.stdin.close()
        try:
            ending = f"ended with status {process.wait(max(self._deadline - time.monotonic(), 0))}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGABRT)  # faulthandler says where each process was
            time.sleep(1)
            ending = "hung"
        if process.returncode not in codes:
            raise CheckFailed(f"{' '.join(process.args[2:])} {ending}: {self.output(process, 'err')[-3000:]}")
        return self.output(process)

    def job(self, *args: object, module: str = "jobs") -> Any:
        return json.loads(self.finish(self.start(f"stress.gpu.{module}", *args)).splitlines()[-1])

    def fsprof(self, *args: object, codes: tuple[int, ...] = (0,)) -> str:
        return self.finish(self.start("forksafe_prof", *args), codes)

    def trace(self, name: str = "t.json") -> GpuTrace:
        self._traces.append(GpuTrace(self.folder / name))
        return self._traces[-1]

    def gpu_states(self) -> list[str]:
        """What the traces say of their GPU capture, to explain a miss."""
        processes = (process for trace in self._traces for process in trace.processes.values())
        return sorted({f"{p['collectors'].get('gpu')} ({p['reason']})" for p in processes})[:6]

    def close(self) -> None:
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                process.wait(5)
