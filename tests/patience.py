"""Lengthens the product's deadlines in every process that a test starts, as its `sitecustomize`.

The shipped deadlines are short, so a stalled machine can use one up. With these, a stall changes nothing and
a wait that should not happen is a hang. A test that needs a deadline to pass names it in `support.shipped`.

It imports no module that a new interpreter lacks, so that the program under test starts as it would.
"""

import os
import sys
import time
from _frozen_importlib_external import PathFinder

LONG_NS = 60 * 10**9
_SILENCE_S = 20  # shorter than a hang, so that a worker which stays silent is still named


def _long(_):
    return LONG_NS


def _is_stopped(pid):
    found = sys.modules["forksafe_prof._base.procfs"].stat(pid)
    return not found or found.state in "Tt"


def _until_all_have_registered(wait_for_workers):
    def patient(*args):
        give_up_s = time.monotonic() + _SILENCE_S
        while True:
            left = wait_for_workers(*args)
            if all(_is_stopped(each.pid) for each in left if each.is_ours) or time.monotonic() > give_up_s:
                return left

    return patient


def _until_all_have_answered(advance):
    def patient(service, now_ns):
        for current in service._rounds.values():
            give_up_s = vars(current).setdefault("give_up_s", time.monotonic() + _SILENCE_S)
            if time.monotonic() < give_up_s and not all(_is_stopped(m.pid) for m in current.waiting.values()):
                current.deadline_ns = max(current.deadline_ns, now_ns + 10**8)
        return advance(service, now_ns)

    return patient


def _until_the_daemon_replies(end_poll):
    return lambda daemon, request, timeout_ns: end_poll(daemon, request, LONG_NS)


# What is waited for; the module and attribute that limit the wait; and a function from old value to new.
CHANGES = [
    ("fork", "_base.settings", "Settings.fork_deadline_ns", _long),
    ("fork", "_worker.fork.hooks", "protocol.deadline_ns", _long),
    ("call", "_worker.lifecycle", "_CALL_DEADLINE_NS", _long),
    ("gpu", "_worker.collectors.gpu.session", "_DEADLINE_NS", _long),
    ("save", "_spool.owner", "_SAVE_DEADLINE_NS", _long),
    ("worker", "_worker.tracing", "_JOIN_DEADLINE_NS", _long),
    ("newborn", "_spool.descendants", "_NEWBORN_NS", _long),
    # A stopped worker can never answer, so these two give up on it as soon as the product does.
    ("worker", "_control.local.discovery", "wait_for_workers", _until_all_have_registered),
    ("worker", "_control.daemon.service", "Service.advance", _until_all_have_answered),
    ("round", "_control.daemon.remote", "Daemon.end_poll", _until_the_daemon_replies),
    ("daemon", "_control.daemon.remote", "_REPLY_DEADLINE_NS", _long),
    ("daemon's start", "_control.daemon.remote", "_START_DEADLINE_NS", _long),
    ("daemon's end", "_cli.commands.daemon", "_STOP_DEADLINE_NS", _long),
    ("signal", "_cli.running.relay", "_MOST_LOOKS", lambda looks: 60 * looks),
    ("signal", "_cli.running.relay", "_MERGE_NS", _long),
    ("witness", "_cli.running.witness", "_SURVIVAL_DEADLINE_NS", _long),
    ("launcher", "_control.cluster.fleet", "_EXIT_WAIT_NS", _long),
    ("dyno", "_control.dynolog.protocol.tcp", "_DEADLINE_NS", _long),
    ("dynolog", "_control.dynolog.server.upstream", "_PROBE_NS", _long),
    ("dynolog's last reply", "_control.dynolog.server.upstream", "_LAST_REPLY_NS", _long),
]


def locate(module, attribute):
    """The object that has the attribute, and its name there."""
    owner, _, name = attribute.rpartition(".")
    return getattr(module, owner, None) if owner else module, name


class _Finder:
    """Changes each module just after its import."""

    def __init__(self, kept):
        self._changes = {}
        for wait, module, *change in CHANGES:
            if wait not in kept:
                self._changes.setdefault(f"forksafe_prof.{module}", []).append(change)
        for name in self._changes.keys() & sys.modules.keys():  # the .pth entry ran before this file
            self._change(sys.modules[name])

    def find_spec(self, name, path, target=None):
        if name not in self._changes or not (spec := PathFinder.find_spec(name, path)):
            return None
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), self._change(module))
        return spec

    def _change(self, module):
        for attribute, renew in self._changes[module.__name__]:
            owner, name = locate(module, attribute)
            if hasattr(owner, name):  # test_patience.py fails for one that has gone
                setattr(owner, name, renew(getattr(owner, name)))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder(os.environ.get("TEST_SHIPPED_DEADLINES", "").split(",")))
