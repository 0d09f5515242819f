"""Programs that several test files run."""

import json
import signal

# An armed process that does as it is told: each line is evaluated, and its value is told back as JSON.
PUPPET = """
import json, os, signal, threading
import forksafe_prof.auto
import forksafe_prof as fp

def recording():
    # The capture shows before anything is in the spool.
    return wait_for(lambda: "gc" in fp.status()["collectors"] and fp.status()["capture"])

def connected(wanted=True):
    return wait_for(lambda: fp.status()["connected"] == wanted)

def mark(name, count=1):
    for number in range(count):
        with fp.span(name, number=number):
            pass

def child(code):
    if (pid := os.fork()) == 0:
        eval(code)
        os._exit(0)
    return pid

tell(os.getpid())
while line := hear():
    tell(json.dumps(eval(line)))
"""

# For the start of a program. `await_work` returns once the monitor has had Python's work run that often.
AWAIT_WORK = """
        def await_work(count, unless=lambda: False):
            from forksafe_prof._native import core
            from forksafe_prof._worker.worker import Worker
            work, runs = Worker.work, []
            Worker.work = lambda self: (work(self), runs.append(1))[0]
            wait_for(lambda: len(runs) >= count or unless() or core.call_work_by(0))
            Worker.work = work
"""


class Puppet:
    def __init__(self, lab, env=None):
        self.running = lab.start(PUPPET, env=env)
        self.pid = int(self.running.hear())

    def __call__(self, expression):
        self.running.tell(expression)
        return json.loads(self.running.hear())

    def problems(self):
        return {problem["name"]: problem["message"] for problem in self("fp.status()")["problems"]}

    def finish(self):
        assert self.running.finish().stderr == ""


def capture(lab, *flags, output="out.json"):
    """Starts a capture that lasts until `end_capture`."""
    return lab.start_fsprof("trace", "-d", "10m", "-o", output, *flags)


def end_capture(lab, command, code=0, output="out.json"):
    command.process.send_signal(signal.SIGINT)
    command.finish(code)
    return lab.trace(output)
