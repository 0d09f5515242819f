"""Runs threads one at a time, switching only where a schedule says, on a clock that moves only when all wait.

Every line of the traced files is a place to switch. The stand-ins below replace the native primitives, with
the same states and the same wake-ups.
"""

import sys
import threading

from forksafe_prof._base.units import NEVER_NS


class Violation(Exception):
    pass


class _Abort(BaseException):
    pass


class _Task:
    def __init__(self, name, is_runtime):
        self.name, self.is_runtime = name, is_runtime
        self.baton = threading.Semaphore(0)
        self.condition, self.deadline_ns, self.is_done = None, NEVER_NS, False


class Scheduler:
    def __init__(self, files, choose):
        """`choose(n)` picks among n runnable threads; 0 is the one that would run anyway."""
        self._files, self._choose = files, choose
        self._tasks, self._threads = [], []
        self._over = threading.Event()
        self.current = None
        self.now_ns = 1
        self.violation = None
        self.timeouts = []

    def spawn(self, name, function, is_runtime=False):
        task = _Task(name, is_runtime)
        self._tasks.append(task)
        self._threads.append(threading.Thread(target=self._main, args=(task, function), daemon=True))
        self._threads[-1].start()
        return task

    def run(self):
        self._hand_over()
        self._over.wait()
        for task in self._tasks:
            task.baton.release()
        for thread in self._threads:
            thread.join()
        if self.violation:
            raise Violation(self.violation)

    def check(self, condition, message):
        if not condition:
            self.violation = self.violation or message

    def wait(self, condition=None, deadline_ns=NEVER_NS):
        """With no condition, only a place to switch."""
        task = self.current
        if self._over.is_set():
            raise _Abort
        task.condition, task.deadline_ns = condition, deadline_ns
        if self._hand_over() is not task:
            task.baton.acquire()
        if self._over.is_set():
            raise _Abort

    def _main(self, task, function):
        task.baton.acquire()
        try:
            if not self._over.is_set():
                sys.settrace(self._on_call)
                function()
        except _Abort:
            return
        except Exception as error:
            self.check(False, f"{task.name} raised {error!r}")
        finally:
            sys.settrace(None)
        task.is_done = True
        if not self._over.is_set():
            self._hand_over()

    def _on_call(self, frame, event, argument):
        return self._on_line if frame.f_code.co_filename in self._files else None

    def _on_line(self, frame, event, argument):
        if event == "line" and not self._over.is_set():
            self.wait()
        return self._on_line

    def _hand_over(self):
        first = self._tasks.index(self.current) if self.current else 0
        live = [task for task in self._tasks[first:] + self._tasks[:first] if not task.is_done]
        ready = [t for t in live if not t.condition or t.condition() or t.deadline_ns <= self.now_ns]
        if not ready and (timed := [task for task in live if task.deadline_ns < NEVER_NS]):
            ready = [min(timed, key=lambda task: task.deadline_ns)]
            self.now_ns = ready[0].deadline_ns
            self.timeouts.append(ready[0].name)
        if not ready or self.violation:
            stuck = [task.name for task in live if not task.is_runtime]
            self.check(not stuck, f"deadlock: {stuck}")
            self._over.set()
            return self.current
        chosen = ready[self._choose(len(ready))] if len(ready) > 1 else ready[0]
        previous, self.current = self.current, chosen
        if chosen is not previous:
            chosen.baton.release()
        return chosen


class Core:
    """Stands in for the native module."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.threads = []
        self.door_is_closed = False

    def now_ns(self):
        return self._scheduler.now_ns

    def thread_key(self):
        return id(self._scheduler.current)

    def free_locks(self, *objects):
        pass

    def close_door(self):
        self.door_is_closed = True

    def FutexEvent(self):
        return _FutexEvent(self._scheduler)

    def BackgroundThread(self, name, callback, due_ns):
        self.threads.append(_BackgroundThread(self._scheduler, self, name, callback, due_ns))
        return self.threads[-1]


class _FutexEvent:
    def __init__(self, scheduler):
        self._scheduler, self._count = scheduler, 0

    def notify(self):
        self._count += 1

    def count(self):
        return self._count

    def wait(self, seen, deadline_ns):
        if self._scheduler.now_ns >= deadline_ns:
            return False
        self._scheduler.wait(lambda: self._count != seen, deadline_ns)
        return True


class _BackgroundThread:
    def __init__(self, scheduler, core, name, callback, due_ns):
        self._scheduler, self._core, self._name, self._callback, self._due_ns = (
            scheduler,
            core,
            name,
            callback,
            due_ns,
        )
        self._busy_count, self._key = 0, 0
        self.state = "idle"

    def start(self):
        if self._core.door_is_closed or not self._callback:
            return
        if self.state == "idle":
            self._key = id(self._scheduler.spawn(self._name, self._main, is_runtime=True))
        self.state = "running"

    def signal(self):
        if self.state == "running":
            self.state = "stopping"

    def _main(self):
        while True:
            self._scheduler.wait(lambda: self.signalled() or self._is_due())
            if self._is_due():
                self._busy_count += 1
                self._due_ns = self._callback()
                self._busy_count += 1
                self._scheduler.wait()
            if self.state == "stopping":
                self.state = "idle"
                return

    def _is_due(self):
        return self._due_ns <= self._scheduler.now_ns and not self._core.door_is_closed

    def wait_gone(self, deadline_ns):
        if self.state != "idle" and self._scheduler.now_ns < deadline_ns:
            self._scheduler.wait(lambda: self.state == "idle", deadline_ns)
        return self.state == "idle"

    def close(self):
        if self.state == "idle":
            self._callback = None

    def signalled(self):
        return self.state != "running"

    def busy_id(self):
        return self._busy_count % 2 and self._busy_count

    def key(self):
        return self._key

    def watch_fd(self, fd):
        pass
