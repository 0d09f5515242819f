"""Reads a worker's samples from its spool while it runs, so that a test can wait for one."""

import contextlib
import ctypes
import math
import os
import statistics
import subprocess
import sysconfig
import time
from pathlib import Path

from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.sample_records import SampleDecoder
from forksafe_prof._spool.segments import Segment, segments_by_worker
from tests.support import ROOT, wait_for

ONE_CORE = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
# For a program: `work` is counted out, so it cannot fall into step with the sampler.
WORK = """
    import itertools
    def work(count):
        for _ in itertools.repeat(None, count): pass
"""
AWAIT_OWN_SAMPLE = f"""
    _sys.path.append({str(ROOT)!r})
    from tests.worker.collectors.sampled import await_own_sample
"""
_CAPTURED = """
{prelude}
    import forksafe_prof
    def rounds(clock=_time.thread_time):
        while hear():
            began_s = clock()
            yield
            tell(clock() - began_s)
    _capture = forksafe_prof.trace("t.json", rate={rate})
    _capture.__enter__()
{code}
    hear()
    _capture.__exit__(None, None, None)
"""


class Sampled:
    def __init__(self, records):
        self.samples, self.names, self.size = [], {}, 0
        self._is_slowed = False
        self.decoder = SampleDecoder(self.samples.append, self.names)
        for kind, thread, time_ns, body in records:
            self.size += layout.RECORD.size + len(body)
            if kind == layout.THREAD:
                self.names[thread] = bodies.text_at(body, 0)[0]
            elif kind in self.decoder.handlers:
                self.decoder.handlers[kind](thread, time_ns, body)
            if kind == layout.SAMPLING:
                *_, self._is_slowed, _ = bodies.SAMPLING.unpack_from(body)
        self.decoder.finish()

    def inside(self, function):
        return [sample for sample in self.samples if any(frame.name == function for frame in sample.frames)]

    def running_s(self, function, since_ns=0, until_ns=math.inf):
        def part(sample):
            overlap_ns = min(sample.until_ns, until_ns) - max(sample.since_ns, since_ns)
            return max(overlap_ns, 0) / (sample.until_ns - sample.since_ns)

        return sum(sample.running_ns * part(sample) for sample in self.inside(function)) / 1e9

    def latest(self):
        """What each thread was doing at the last look, by its name."""
        samples = (sample for sample in self.samples if sample.until_ns == self.decoder.latest_ns)
        return {self.names.get(sample.tid): sample for sample in samples}

    @property
    def is_idle(self):
        """The sampler has backed off to looking a few times a second, and not because the machine is busy."""
        return self.decoder.due_ns - self.decoder.latest_ns > 200_000_000 and not self._is_slowed


def _records(home, pid):
    for spool in sorted(Path(home).glob("spools/*")):
        for worker, paths in segments_by_worker(str(spool)).items():
            for path in paths if layout.split_worker_id(worker)[0] == pid else ():
                with open(path, "rb") as file:
                    segment = Segment(file.read())
                if segment.writer == layout.SAMPLE_WRITER:
                    yield from segment.records()


def _samples_if(condition, home, pid):
    with contextlib.suppress(KeyError):  # the segment grew while it was being copied
        sampled = Sampled(_records(home, pid))
        return condition(sampled) and sampled


def find_thread(pid, name):
    """Its folder in /proc, or None."""
    for task in Path(f"/proc/{pid}").glob("task/*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            if (task / "comm").read_text() == f"{name}\n":
                return task
    return None


def await_samples(lab, pid, condition):
    return wait_for(lambda: _samples_if(condition, lab.home, pid))


def await_own_sample():
    """For a program. It never sleeps, so it yields to no greenlet."""
    for _ in range(2):  # a look that was under way may have read the stack before the call
        now_ns = time.monotonic_ns()
        while not _samples_if(
            lambda sampled: sampled.decoder.latest_ns > now_ns,  # noqa: B023 - it is called at once
            os.environ["FSPROF_DIR"],
            os.getpid(),
        ):
            pass


class Job:
    """A program in a capture of its own. It ends with `hear()`, so its spool is there until `finish`."""

    def __init__(self, lab, code, rate=100, prefix=(), env=None, prelude=""):
        self._lab, self._looked_ns = lab, 0
        code = _CAPTURED.format(rate=rate, code=code, prelude=prelude)
        self.program = lab.spawn(*prefix, lab.python, lab.script(code), env=env)
        self.pid, self.hear, self.tell = self.program.pid, self.program.hear, self.program.tell

    def until(self, condition):
        """The samples so far, once they meet the condition."""

        def check():
            assert self.program.process.poll() is None, self.program.stderr
            return _samples_if(condition, self._lab.home, self.pid)

        return wait_for(check)

    def now(self):
        """The samples up to this moment."""
        now_ns = time.monotonic_ns()
        return self.until(lambda sampled: sampled.decoder.latest_ns > now_ns)

    def round(self):
        """Runs the body of the program's `for _ in rounds():` once. Returns its samples, with `used_s` by the
        program's own clock.

        A late look stands for its whole interval, so one stall can decide a sum of samples. But the sampler
        looks between any two rounds, so a stall of any length spoils only one, which `median` ignores.
        """
        self.tell()
        used_s, sampled = float(self.hear()), self.now()
        sampled.used_s = used_s
        sampled.samples = [sample for sample in sampled.samples if sample.since_ns >= self._looked_ns]
        self._looked_ns = sampled.decoder.latest_ns
        return sampled

    def rounds(self, count):
        self.now()  # the sampler has begun
        return [self.round() for _ in range(count)]

    def finish(self):
        self.tell()
        assert self.program.finish().stderr == ""
        return self._lab.trace("t.json")


def median(rounds, measure):
    values = [measure(one) for one in rounds]
    print("by round:", *(f"{value:.2f}" for value in values))
    return statistics.median(values)


def running_share(rounds, function):
    """The function's sampled running time in the median round, as a share of the program's own count."""
    return median(rounds, lambda one: one.running_s(function) / one.used_s)


def load_with_sampler_source(folder, code):
    """Builds C code that includes a part of the sampler, to step that by hand."""
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{ROOT}/src/forksafe_prof/_native"]
    command = ["cc", "-shared", "-fPIC", *includes, "-xc", "-", "-o", folder / "stepped.so"]
    subprocess.run(command, input=code, text=True, check=True)
    return ctypes.CDLL(str(folder / "stepped.so"))


def preloading(lab, code):
    lab.compile_library(code)
    return {"LD_PRELOAD": f"{lab.env.get('LD_PRELOAD', '')} {lab.folder}/library.so"}
