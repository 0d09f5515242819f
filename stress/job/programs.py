"""Ways to start another program through subprocess. Each function is one round."""

import os
import subprocess
import sys
import time

from stress.job import ledger
from stress.job.child import ChildOrder
from stress.job.plan import Plan, settle


def _argv(order: ChildOrder) -> list[str]:
    return [sys.executable, "-m", "stress.job.child", *map(str, order)]


def _before_exec() -> None:
    ledger.write(("fork",))


def python(plan: Plan) -> None:
    order = plan.order("subprocess")
    settle(order, subprocess.call(_argv(order)))


def python_with_preexec(plan: Plan) -> None:
    order = plan.order("preexec_fn")
    settle(order, subprocess.call(_argv(order), preexec_fn=_before_exec))


def not_python(plan: Plan) -> None:
    """These must not show as traced workers, although a preexec_fn makes Python run the fork hooks."""
    for preexec_fn in (None, _before_exec):
        began_ns = time.monotonic_ns()
        process = subprocess.Popen(["/bin/true"], preexec_fn=preexec_fn)
        status = process.wait()
        ledger.write(("foreign", process.pid, began_ns, time.monotonic_ns()), ("status", "true", 0, status))


def short_programs(plan: Plan) -> None:
    """They arm themselves, by the import or from 16 threads at once, and exit within milliseconds."""
    unarmed = {name: value for name, value in os.environ.items() if (name, value) != ("FSPROF", "1")}
    orders = [plan.order("short-program", end) for end in ("return", "sys.exit")]
    for order, process in [(order, subprocess.Popen(_argv(order), env=unarmed)) for order in orders]:
        settle(order, process.wait())
