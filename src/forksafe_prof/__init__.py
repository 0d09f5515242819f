"""One timeline of a multi-process Python job, every worker included.

Importing this package starts nothing. `import forksafe_prof.auto` arms the process and its descendants.
"""

from forksafe_prof._base.errors import FsprofError
from forksafe_prof._worker.collectors.marks import counter, instant, span, step
from forksafe_prof._worker.fork.hooks import fork_guard
from forksafe_prof._worker.lifecycle import set_role, start, status, stop
from forksafe_prof._worker.tracing import trace

__all__ = [
    "FsprofError",
    "counter",
    "fork_guard",
    "instant",
    "set_role",
    "span",
    "start",
    "status",
    "step",
    "stop",
    "trace",
]
