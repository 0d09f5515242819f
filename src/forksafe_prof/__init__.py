"""One timeline of a multi-process Python job, every worker included.

Importing this package starts nothing. `import forksafe_prof.auto` arms the process and its descendants.
"""

import sys as _sys

from forksafe_prof._base.errors import FsprofError

_handled = _sys.exception()
try:
    import forksafe_prof._native.core as _core  # noqa: F401 - first, and by this form, for the clearest error
    from forksafe_prof._worker.collectors.marks import counter, instant, span, step
    from forksafe_prof._worker.fork.hooks import fork_guard
    from forksafe_prof._worker.lifecycle import set_role, start, status, stop
    from forksafe_prof._worker.tracing import trace
except Exception as _error:
    # This is a subinterpreter, or the C module is missing, broken or of another version.
    from forksafe_prof._worker.inactive import public_names as _inactive_names

    globals().update(_inactive_names(_error, _handled))  # unseen by type checkers, which keep the real types
del _handled


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext forksafe_prof`, which gives the `%%fsprof` cell magic."""
    from forksafe_prof._notebook.magic import load

    load(shell, trace)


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
