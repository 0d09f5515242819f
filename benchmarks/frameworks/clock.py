"""A program's own account of its phases. It knows nothing of the profiler."""

import contextlib
import json
import time
from collections import Counter

_PAUSES = ("evaluation", "checkpoints")


class Clock:
    """Time goes to the innermost phase, but all inside an evaluation or a checkpoint is part of that."""

    def __init__(self):
        self._open = ["other"]
        self._since = time.perf_counter()
        self._times = Counter()
        self._steps = []  # the times so far, at the end of each optimizer step

    def _account(self):
        now = time.perf_counter()
        self._times[self._open[-1]] += now - self._since
        self._since = now

    @contextlib.contextmanager
    def phase(self, name):
        self._account()
        self._open.append(self._open[-1] if self._open[-1] in _PAUSES and name not in _PAUSES else name)
        try:
            yield
        finally:
            self._account()
            self._open.pop()

    def wrap(self, owner, method, name):
        function = getattr(owner, method)

        def wrapper(*args, **kwargs):
            with self.phase(name):
                return function(*args, **kwargs)

        setattr(owner, method, wrapper)

    def end_step(self, *details):
        self._account()
        self._steps.append(self._times.copy())

    def save(self, path):
        """From the end of the first step to the end of the last, as whole steps are."""
        with open(path, "w") as file:
            json.dump(self._steps[-1] - self._steps[0], file)
