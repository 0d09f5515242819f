"""The one that its peers wait for in an MPI call, which has no frame, or at a barrier between threads."""

from collections.abc import Iterator

from forksafe_prof._report import frames
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import Charge, CriticalPath, split, total_ns
from forksafe_prof._report.path.groups import Member

_LEAST_SHARE = 0.15
_USUALLY = 0.75


def find(path: CriticalPath) -> Iterator[Finding]:
    waits = split(path.charges, _late_member)
    for member, charges in list(waits.items())[:1]:
        # Peers that take turns at being last are only noisy.
        is_usual = total_ns(charges) >= _USUALLY * sum(map(total_ns, waits.values()))
        # The charges are the share of those that wait, but the whole job is held up meanwhile.
        size = member.group.size
        cost_ns = total_ns(charge for charge in charges if charge.doing != "core") * size / (size - 1)
        if is_usual and chains.is_costly(path, cost_ns, _LEAST_SHARE):
            function, _ = chains.main_function(charges)
            title = (
                f"{member} is late, which costs {chains.share_of_time(path, cost_ns)}; "
                f"while its peers wait, it {chains.usual_doing(charges)} in {function}"
            )
            advice = f"Even out the work that {function.name} gets. Those that wait are not the problem."
            yield chains.finding_of("straggler", title, cost_ns, charges, advice)


def _late_member(charge: Charge) -> Member | None:
    if not (found := charge.link(Activity.PEERS)):
        return None
    waiter, late = found[0].waiter, found[1].member
    # straggler.py judges those, in any trace.
    has_a_frame = waiter.stack.marks & (frames.COLLECTIVE | frames.BACKWARD) and late.group.are_processes
    return None if has_a_frame else late
