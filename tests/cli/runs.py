"""A job under `fsprof run`, and the processes around it."""

import os
import signal
from pathlib import Path

import psutil

from tests.support import wait_for

LAST = signal.SIGRTMAX - 1
# It runs its argument, and then tells the number of each signal that it gets.
LISTENER = """
    import os, signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    tell(os.getpid(), os.getppid())
    wanted = signal.valid_signals() - {signal.SIGCONT}  # which a stall of the test brings too
    exec(sys.argv[1])
    tell("ready")
    while True:
        tell(signal.sigwaitinfo(wanted).si_signo)
"""


def run_argv(lab, *command):
    return [lab.python, "-m", "forksafe_prof", "run", "-o", "t.json", "--", *command]


def state(pid):
    """As `ps` shows it, or None once the process has ended."""
    try:
        letter = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if letter in "ZX" else letter


def has_pending(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("ShdPnd:")[2].split()[0], 16) != 0


class Run:
    """The program must first tell its pid and its parent's. `caller` goes before the whole command line."""

    def __init__(self, lab, program, *args, caller=(), env=None):
        self.running = lab.spawn(*caller, *run_argv(lab, lab.python, lab.script(program), *args), env=env)
        self.command, self.front = map(int, self.running.hear().split())

    def everyone(self):
        """The front comes first even if pids have wrapped around."""
        return [self.front, *sorted(each.pid for each in psutil.Process(self.front).children(True))]

    def helpers(self):
        return [each for each in psutil.Process(self.front).children() if each.pid != self.command]

    def exporter(self):
        (found,) = (each for each in self.helpers() if "(witness)" not in each.cmdline())
        return found


class Listener(Run):
    def __init__(self, lab, first="", **options):
        super().__init__(lab, LISTENER, first, **options)
        assert self.running.hear() == "ready"

    def heard(self, at_least=1):
        """The signals that the job has got. They are passed on in order, so none can come after LAST."""
        numbers = [int(self.running.hear()) for _ in range(at_least)]
        wait_for(lambda: not has_pending(self.front))
        os.kill(self.front, LAST)
        return numbers + list(iter(lambda: int(self.running.hear()), LAST))
