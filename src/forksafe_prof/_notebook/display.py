"""A trace's report as a notebook's output: text, and the page in a frame.

`fsprof report` makes both in a process of its own, so the kernel gets neither its imports nor its memory.
"""

import html
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.source import CELLS_VARIABLE

# The page's scripts may run, but in an origin of their own, from which they cannot reach the notebook.
# Jupyter takes the frame out of a notebook that is not trusted, so the text is here too.
_HTML = (
    '<iframe sandbox="allow-scripts" title="fsprof report" srcdoc="{page}" '
    'style="width: 100%; height: 720px; border: 1px solid #8884; resize: vertical"></iframe>'
    "<details><summary>As text</summary><pre>{text}</pre></details><p>{where}</p>"
)
_COLOUR_VARIABLES = ("FORCE_COLOR", "TTY_COMPATIBLE")  # a kernel sets the first; rich then draws into a pipe


def report_bundle(path: str, cells: Mapping[str, str]) -> dict[str, str]:
    """By MIME type. `cells` has the text of each cell, by its name."""
    where = f"The trace is in {path}"
    try:
        text, page = _run_report(path, cells)
    except (FsprofError, OSError) as error:
        reason = describe(error)
    except KeyboardInterrupt:  # the cell itself has run to its end, and keeps its result
        reason = "interrupted"
    else:
        markup = _HTML.format(page=html.escape(page), text=html.escape(text), where=html.escape(where))
        return {"text/plain": f"{text}\n{where}", "text/html": markup}
    return {"text/plain": f"No report: {reason}\n{where}; try: fsprof report {shlex.quote(path)}"}


def _run_report(path: str, cells: Mapping[str, str]) -> tuple[str, str]:
    with tempfile.TemporaryDirectory(prefix="fsprof-report-") as folder:
        for name, text in cells.items():
            Path(folder, f"{name}.py").write_bytes(text.encode("utf-8", "replace"))
        page = Path(folder, "page.html")
        environment = {name: value for name, value in os.environ.items() if name not in _COLOUR_VARIABLES}
        done = subprocess.run(
            # -P, or a `random.py` beside the notebook would be imported in place of Python's.
            [sys.executable, "-P", "-m", "forksafe_prof", "report", "--html", page, path],
            env=environment | {"FSPROF": "0", "PYTHONIOENCODING": "utf-8", CELLS_VARIABLE: folder},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            last_words = done.stderr.strip().rpartition("\n")[2].removeprefix("fsprof: ")
            raise FsprofError(last_words or f"fsprof report ended with status {done.returncode}")
        return done.stdout, page.read_text("utf-8")
