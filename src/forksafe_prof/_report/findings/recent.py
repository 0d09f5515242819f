"""Looks in the recent stretch of a thinned trace for the findings that its old part cannot show."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from forksafe_prof._report import stretch, thinned
from forksafe_prof._report.findings.finding import Finding
from forksafe_prof._report.path.following import CriticalPath
from forksafe_prof._report.thinned import Need, Recent

Finder = Callable[[CriticalPath], Iterable[Finding]]

_NOISE = 0.05  # by which two like stretches differ


class Judge:
    def __init__(self, path: CriticalPath, recent: Recent | None) -> None:
        self._path, self._recent = path, recent

    @cached_property
    def recent_path(self) -> CriticalPath | None:
        return CriticalPath(self._recent.job) if self._recent else None

    def find(
        self,
        finder: Finder,
        needs: Need = Need.STACKS,
        may_be_hidden: Callable[[CriticalPath], bool] | None = None,
    ) -> list[Finding]:
        """In all of the job if it can be told there, and else in the recent stretch."""
        processes = self._path.job.processes
        is_lacking = thinned.lacks(processes, needs | Need.STACKS)
        found = [] if is_lacking else list(finder(self._path))
        if found or not self._recent:
            return found
        is_blurred = any(process.blurred or process.count > 1 for process in processes)
        if (
            not (is_lacking or (is_blurred and may_be_hidden and may_be_hidden(self._path)))
            or not self.recent_path
        ):
            return []
        return list(self._stand_for_all(finder(self.recent_path)))

    def _stand_for_all(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Of the recent stretch's findings, those that are not only about how the job ends."""
        assert self._recent
        job = self._path.job
        same = {process.whole or process: process for process in job.processes}
        for finding in findings:
            share = finding.cost_ns / self._recent.job.duration_ns
            least_share = share - max(self._difference(finding) - _NOISE, 0)
            finding.whole_cost_ns = max(finding.cost_ns, round(least_share * job.duration_ns))
            if finding.whole_cost_ns >= share * job.duration_ns / 2:
                finding.stretch = self._recent.job
                title = finding.title.replace("the stretch's time", "the time")
                finding.title = f"In {stretch.last_in_words(self._recent.job)}: {title}"
                finding.processes = [same[process.whole or process] for process in finding.processes]
                yield finding

    def _difference(self, finding: Finding) -> float:
        """The share of its kinds of process's time that goes otherwise in the recent stretch than in all."""
        if not self.recent_path or thinned.lacks(self._path.job.processes, Need.STACKS):
            return 0
        families = {process.family for process in finding.processes}
        whole, recent = (_doings(path, families) for path in (self._path, self.recent_path))
        if not (whole and recent):
            return 0
        return 1 - sum(
            min(whole[key] / whole.total(), count / recent.total()) for key, count in recent.items()
        )


def _doings(path: CriticalPath, families: set[str]) -> Counter[object]:
    states = (state for moment in path.moments for state in moment.all_states())
    return Counter(
        (state.member.process.family, state.activity, state.stack.marks)
        for state in states
        if state.member.process.family in families
    )
