"""Shows how far the reading of a trace has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from forksafe_prof._cli import terminal

_BAR_PERIOD_S = 0.05
_LINE_PERIOD_S = 5


@contextlib.contextmanager
def analysis_progress() -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal. In a log, a line now and then, and none if the work is quick."""
    is_terminal = sys.stderr.isatty()
    period_s = _BAR_PERIOD_S if is_terminal else _LINE_PERIOD_S
    due_s = 0 if is_terminal else time.process_time() + period_s

    def show(stage: str, done: float) -> None:
        nonlocal due_s
        if (now_s := time.process_time()) >= due_s:
            due_s = now_s + period_s
            label = f"{stage}: {done:.0%}" if done < 1 else stage
            if is_terminal:
                bar(terminal.printable(label), done)
            else:
                terminal.say(label)

    with terminal.progress_bar() as bar:
        yield show
