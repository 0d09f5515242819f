"""The top finding, at the end of a capture. The trace is already written, and nothing here may spoil that."""

import os
import shlex
import time
from typing import IO, Any, NamedTuple

from forksafe_prof._base.errors import describe
from forksafe_prof._cli import terminal

_BUDGET_S = 1.5  # of CPU time, so that a busy machine gives the same answer
_MOST_BYTES = 100_000_000  # of JSON: even the quickest kind would not be done in that time
_MOST_NAMED = 4
_PACKING = 6  # a compressed or binary trace is at least this many times smaller than its JSON


class TopFinding(NamedTuple):
    finding: dict[str, Any] | None = None
    why_none: str = ""


class _OverBudgetError(Exception):
    pass


def find(files: list[str]) -> TopFinding:
    deadline_s = time.process_time() + _BUDGET_S

    def check(stage: str, done: float) -> None:
        if time.process_time() > deadline_s:
            raise _OverBudgetError

    try:
        sizes = (
            os.path.getsize(file) * (1 if file.lower().endswith(".json") else _PACKING) for file in files
        )
        if sum(sizes) > _MOST_BYTES:
            raise _OverBudgetError
        from forksafe_prof._report.findings.describing import describe_findings
        from forksafe_prof._report.loading import open_job
        from forksafe_prof._report.path.following import CriticalPath
        from forksafe_prof._report.thinned import recent

        with open_job(files, check) as job:
            found = describe_findings(CriticalPath(job), recent(job), with_source=True)
        # The table has already told of missing data.
        return TopFinding(next((finding for finding in found if finding["kind"] != "missing-data"), None))
    except _OverBudgetError:
        return TopFinding(why_none="it is too large to analyse at once")
    except KeyboardInterrupt:
        return TopFinding(why_none="interrupted")
    except Exception as error:
        return TopFinding(why_none=describe(error))


def show(files: list[str], file: IO[str]) -> None:
    finding, why_none = find(files)
    if finding:
        terminal.write_line(f"Top finding: {finding['title']}", file)
    elif why_none:
        terminal.write_line(f"No findings yet: {why_none}", file)
    names = [os.path.basename(path) if _is_here(path) else path for path in files]
    words = shlex.join(names)
    if len(names) > _MOST_NAMED:  # --per-process ends each name with _<pid>
        words = " ".join(dict.fromkeys(f"{shlex.quote(name.rpartition('_')[0])}_[0-9]*" for name in names))
    terminal.write_line(f"Next: fsprof report {words}, or open it at https://ui.perfetto.dev", file)


def _is_here(path: str) -> bool:
    try:
        return os.path.dirname(path) == os.getcwd()
    except OSError:  # the job has removed the folder
        return False
