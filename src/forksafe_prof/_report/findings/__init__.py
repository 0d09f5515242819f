"""One module for each kind of finding. docs/report.md lists the thresholds past which each is reported."""

from forksafe_prof._report.findings import (
    compiling,
    garbage_collection,
    gpu,
    memory,
    missing,
    pools,
    startup,
    starvation,
    straggler,
)
from forksafe_prof._report.findings.finding import Finding
from forksafe_prof._report.model import Job

_KINDS = (starvation, straggler, compiling, startup, garbage_collection, pools, gpu, memory, missing)


def find_all(job: Job) -> list[Finding]:
    """Most costly first."""
    found: list[Finding] = [finding for kind in _KINDS for finding in kind.find(job)]
    return sorted(found, key=lambda finding: -finding.cost_ns)
