"""In a pipeline, a command that makes its own process group shares the terminal as it would alone."""

import os
import pty
import shlex
import textwrap

import pytest

from tests.cli.runs import run_argv
from tests.support import wait_for

# For both ends of the pipe. `read_key` reads one line from the terminal, and notes it in a file.
KEYS = """
import os, signal, sys
def note(name, text=b""):
    with open(name + ".new", "wb") as file: file.write(text)
    os.rename(name + ".new", name)
def read_key(name): note(name, os.read(os.open("/dev/tty", os.O_RDONLY), 100))
def after(name): wait_for(lambda: os.path.exists(name))
if sys.argv[1:] == ["own group"]: os.setpgid(0, 0)
"""


class Pipeline:
    """`JOB | PAGER` in a shell with job control, on a terminal of its own."""

    def __init__(self, lab, way):
        self._lab, self._way = lab, way
        keyboard, terminal = pty.openpty()
        self.keys, self._terminal = open(keyboard, "wb", 0), open(terminal)  # noqa: SIM115 - see `close`

    def start(self, job, pager, then=""):
        lab = self._lab
        job, pager = ([lab.python, lab.script(KEYS + textwrap.dedent(code))] for code in (job, pager))
        job = ["timeout", "1h", *job] if "timeout" in self._way else [*job, "own group"]
        line = f"{shlex.join(job if 'bare' in self._way else run_argv(lab, *job))} | {shlex.join(pager)}"
        take_terminal = ("sh", "-c", f'exec "$@" <>{os.ttyname(self._terminal.fileno())} >/dev/null', "-")
        return lab.spawn(*take_terminal, "bash", "--norc", "-ic", f"{line}; {then}")

    def noted(self, name):
        wait_for((self._lab.folder / name).exists)
        return (self._lab.folder / name).read_text()

    def close(self):
        self.keys.close(), self._terminal.close()


@pytest.fixture(params=["bare timeout", "timeout", "setpgid"])
def pipeline(lab, request):
    made = Pipeline(lab, request.param)
    yield made
    made.close()


def test_both_ends_read_the_terminal_in_turn(pipeline):
    shell = pipeline.start(
        'read_key("a"); after("b"); read_key("c")',
        'after("a"); read_key("b"); after("c"); sys.stdin.read(); read_key("d")',
    )
    pipeline.keys.write(b"1\n2\n3\n4\n")
    shell.finish()
    assert [pipeline.noted(name) for name in "abcd"] == ["1\n", "2\n", "3\n", "4\n"]


def test_ctrl_c_reaches_both_ends(pipeline):
    waiting = """
        signal.pthread_sigmask(signal.SIG_BLOCK, {{signal.SIGINT}})
        {}
        signal.sigwait({{signal.SIGINT}})
    """
    shell = pipeline.start(waiting.format('after("ready"); read_key("a")'), waiting.format('note("ready")'))
    pipeline.keys.write(b"1\n")
    pipeline.noted("a")
    pipeline.keys.write(b"\x03")
    shell.finish()


def test_ctrl_z_gives_the_shell_back_and_fg_goes_on(pipeline):
    shell = pipeline.start(
        'after("ready"); read_key("a"); after("stopped"); read_key("b")',
        """
        def check_and_stop(number, frame):  # a pager restores the terminal's settings here
            note("in foreground", b"%d" % (os.tcgetpgrp(terminal) == os.getpgrp()))
            os.kill(os.getpid(), signal.SIGSTOP)
        terminal = os.open("/dev/tty", os.O_RDWR)
        signal.signal(signal.SIGTSTP, check_and_stop)
        note("ready"), after("b")
        """,
        then="echo >stopped; fg",
    )
    pipeline.keys.write(b"1\n")
    pipeline.noted("a")
    pipeline.keys.write(b"\x1a")
    pipeline.noted("stopped")
    assert pipeline.noted("in foreground") == "1"
    pipeline.keys.write(b"2\n")
    shell.finish()
    assert pipeline.noted("b") == "2\n"
