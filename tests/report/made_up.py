"""Traces written by hand, in which every time is known. Times are milliseconds."""

import hashlib
import json

from forksafe_prof._report.loading import open_job
from forksafe_prof._report.report import make_report

LIB = "/usr/lib/python3.13/"
TORCH = "/env/site-packages/torch/"
TRAINER = "/env/site-packages/transformers/trainer.py"
GENERATION = "/env/site-packages/transformers/generation/utils.py"
LIGHTNING = "/env/site-packages/lightning/pytorch/"
FILES = {
    "all_reduce": f"{TORCH}distributed/distributed_c10d.py",
    "Tensor.backward": f"{TORCH}_tensor.py",
    "_engine_run_backward": f"{TORCH}autograd/graph.py",
    "Module._call_impl": f"{TORCH}nn/modules/module.py",
    "_MapDatasetFetcher.fetch": f"{TORCH}utils/data/_utils/fetch.py",
    "_compile": f"{TORCH}_dynamo/convert_frame.py",
    "compile_fx_inner": f"{TORCH}_inductor/compile_fx.py",
    "cudagraphify.<locals>.run": f"{TORCH}_inductor/compile_fx.py",
    "make_graph_return_tuple.<locals>.wrapper": f"{TORCH}_inductor/compile_fx.py",
    "_find_and_load": "<frozen importlib._bootstrap>",
    "BaseProcess._bootstrap": f"{LIB}multiprocessing/process.py",
    "BaseProcess.run": f"{LIB}multiprocessing/process.py",
    "BaseProcess.join": f"{LIB}multiprocessing/process.py",
    "_BaseDataLoaderIter.__next__": f"{TORCH}utils/data/dataloader.py",
    "_MultiProcessingDataLoaderIter.__init__": f"{TORCH}utils/data/dataloader.py",
    "Thread.join": f"{LIB}threading.py",
    "mapstar": f"{LIB}multiprocessing/pool.py",
    "Pool.map": f"{LIB}multiprocessing/pool.py",
    "worker": f"{LIB}multiprocessing/pool.py",
    "ApplyResult.wait": f"{LIB}multiprocessing/pool.py",
    "SimpleQueue.get": f"{LIB}multiprocessing/queues.py",
    "Thread.run": f"{LIB}threading.py",
    "Event.wait": f"{LIB}threading.py",
    "Semaphore.acquire": f"{LIB}threading.py",
    "Queue.get": f"{LIB}queue.py",
    "Queue.join": f"{LIB}queue.py",
    "_exit_function": f"{LIB}multiprocessing/util.py",
    "Queue.put": f"{LIB}queue.py",
    "SemLock.__enter__": f"{LIB}multiprocessing/synchronize.py",
    "Connection.send": f"{LIB}multiprocessing/connection.py",
    "Connection.recv": f"{LIB}multiprocessing/connection.py",
    "BaseProxy._callmethod": f"{LIB}multiprocessing/managers.py",
    "Popen.wait": f"{LIB}subprocess.py",
    "BaseEventLoop._run_once": f"{LIB}asyncio/base_events.py",
    "Handle._run": f"{LIB}asyncio/events.py",
    "Lock.acquire": f"{LIB}asyncio/locks.py",
    "Condition.wait": f"{LIB}asyncio/locks.py",
    "launch_agent": f"{TORCH}distributed/launcher/api.py",
    "Timer.run": f"{LIB}threading.py",
    "TMonitor.run": "/env/site-packages/tqdm/_monitor.py",
    "(await)": "",
    "(torn stack)": "",
    "Linear.forward": f"{TORCH}nn/modules/linear.py",
    "cross_entropy": f"{TORCH}nn/functional.py",
    "wrapper": f"{TORCH}optim/optimizer.py",
    "SGD.step": f"{TORCH}optim/sgd.py",
    "torch.save": f"{TORCH}serialization.py",
    "Trainer.train": TRAINER,
    "Trainer.evaluate": TRAINER,
    "Trainer.log": TRAINER,
    "Trainer._save_checkpoint": TRAINER,
    "Strategy.training_step": f"{LIGHTNING}strategies/strategy.py",
    "Closure.closure": f"{LIGHTNING}loops/optimization/automatic.py",
    "_EvaluationLoop.run": f"{LIGHTNING}loops/evaluation_loop.py",
    "Trainer.save_checkpoint": f"{LIGHTNING}trainer/trainer.py",
    "GenerationMixin._sample": GENERATION,
    "GenerationMixin._prefill": GENERATION,
    "LogitsProcessorList.__call__": GENERATION,
    "socket.accept": f"{LIB}socket.py",
}
CHILD = "BaseProcess._bootstrap;BaseProcess.run"
BACKWARD = "Tensor.backward;_engine_run_backward"


class MadeUp:
    def __init__(self):
        self.events, self.processes, self.hosts = [], [], []
        self._clocks, self._rows = {}, {}
        self.file = "/job/train.py"

    def process(self, pid, role, ppid=0, **facts):
        self.processes.append(
            {"pid": pid, "ppid": ppid, "role": role, "host": "h", "outcome": "traced"} | facts
        )
        return pid

    def slice(self, pid, cat, name, start, length, tid=None, **args):
        times = {"ts": start * 1000, "dur": length * 1000}
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid or pid, **times, "args": args}
        )

    def span(self, pid, name, start, length, **args):
        self.slice(pid, "user_annotation", name, start, length, **args)

    def _file_of(self, name, default):
        return "" if name.startswith("nn.Module: ") else FILES.get(name, default)

    def name_row(self, pid, tid, name):
        self.events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})

    def thread(self, pid, tid, name, *parts, has_own_row=True):
        """Another thread, from time 0. Only one that has spans has a row with its own id."""
        self.name_row(pid, 10**7 + tid, f"{name} samples")
        if has_own_row:
            self.name_row(pid, tid, name)
        self.stacks(pid, 0, *parts, tid=tid)

    def stacks(self, pid, start, *parts, tid=None):
        """Each part is a stack as `outer;inner`, its length and its CPU time. Returns when the last ends."""
        tid = tid or pid
        for stack, length, cpu in parts:
            clock = self._clocks.get(tid, 0)
            self._clocks[tid] = clock + round(cpu * 1000)
            for name in stack.split(";"):
                args = {"file": self._file_of(name, "/job/train.py"), "line": 7}
                args |= {"cpu_start_us": clock, "cpu_us": round(cpu * 1000)}
                self.slice(pid, "python_sample", name, start, length, 10**7 + tid, **args)
            start += length
        return start

    def states(self, pid, *parts, thread="MainThread", start=0):
        """A thread with lines and states. Each part is a stack as `outer:3;inner:12`, its length, its wait,
        and perhaps more arguments. The wait `run` is a core in use."""
        tid = self._rows.setdefault((pid, thread), 3 * 10**7 + len(self._rows))
        self.name_row(pid, tid, f"{thread} samples")
        for stack, length, wait, *more in parts:
            names, lines = zip(*(frame.rsplit(":", 1) for frame in stack.split(";")), strict=True)
            cpu_us = round(1000 * length) if wait == "run" else 0
            args = {"lines": " ".join(lines), "cpu_us": cpu_us, "wait": "core" if wait == "run" else wait}
            args |= more[0] if more else {}
            for name in names:
                place = {"file": self._file_of(name, self.file), "line": 1, "cpu_start_us": 0, "cpu_us": 0}
                self.slice(pid, "python_sample", name, start, length, tid, **place)
            self.slice(pid, "python_state", wait, start, length, tid, **args)
            start += length
        return self

    def source(self, path, lines):
        """The job's file, as {line: text}. Call it once the processes are there, and before any states."""
        path.write_text("".join(lines.get(number, "") + "\n" for number in range(1, max(lines) + 1)))
        self.file = str(path)
        args = {"file": self.file, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        pid = self.processes[0]["pid"]
        self.events.append({"ph": "M", "name": "source_file", "pid": pid, "tid": pid, "args": args})

    def steps(self, pid, count, *parts, start=0):
        for number in range(count):
            end = self.stacks(pid, start, *parts)
            self.span(pid, f"ProfilerStep#{number}", start, end - start, tid=2 * 10**7 + pid)
            start = end

    def save(self, path):
        ours = {"version": 1, "hosts": self.hosts, "processes": self.processes}
        path.write_text(json.dumps({"traceEvents": self.events, "fsprof": ours}))
        return path

    def report(self, folder, **options):
        return report_of(self.save(folder / "made-up.json"), **options)


def report_of(*paths, **options):
    with open_job(list(map(str, paths)), **options) as job:
        return make_report(job)


def losses(report):
    """Its findings, less those that only say where the time went."""
    return [finding for finding in report["findings"] if finding["kind"] != "hot-spot"]


def starved(cause="slow_denoise", role="train.py"):
    """Twenty steps of 100 ms, each of which waits 90 ms for two busy loader workers."""
    trace = MadeUp()
    trace.process(1, role)
    trace.steps(1, 20, ("main;SimpleQueue.get", 90, 0), ("main;Module._call_impl", 4, 4), (BACKWARD, 6, 6))
    for number in range(20):
        trace.span(1, "wait for batch", 100 * number, 90)
    for pid in (2, 3):
        trace.process(pid, f"loader {pid - 2}", 1)
        for start in range(0, 2000, 200):
            trace.span(pid, "produce batch", start, 200)
            fetch = "_MapDatasetFetcher.fetch"
            trace.stacks(pid, start, (f"{fetch};{cause};<listcomp>", 190, 190), (f"{fetch};flip", 10, 10))
    return trace
