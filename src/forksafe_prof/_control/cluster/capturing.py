"""One capture or snapshot on every host, up to the point where each has a spool to export."""

from forksafe_prof._base.units import MS_NS, format_duration
from forksafe_prof._control.cluster import agent_requests, clock, starting
from forksafe_prof._control.cluster.fleet import Fleet, Host
from forksafe_prof._control.cluster.wire import Message
from forksafe_prof._native import core

_LATE_NS = 20 * MS_NS


def record(fleet: Fleet, request: Message) -> list[str]:
    """Has every host record the same window. Returns notes on the capture as a whole.

    `request` is the agents' "prepare" message. The start is chosen here.
    """
    fleet.connect()
    prepared = agent_requests.ask(fleet, "prepare", lambda host: request)
    agent_requests.compare_clocks(fleet)
    paces = agent_requests.ask(fleet, "pace", lambda host: {}) if request["steps"] else {}
    if not fleet.live:
        return []
    survey_ns = max(prepared[host]["survey_ns"] for host in fleet.live)
    start_ns = core.now_ns() + starting.lead_ns(fleet.live, survey_ns)
    stepping = [
        starting.Pace._make([*answer["pace"], host.heard_ns])
        for host, answer in paces.items()
        if answer["pace"]
    ]
    first = starting.first_step(stepping, start_ns) if stepping else 0

    def start_on(host: Host) -> Message:
        return {"start_ns": start_ns + clock.estimate(host.clock).offset_ns, "first_step": first or 0}

    fleet.has_begun = fleet.is_recording = True
    recorded = agent_requests.ask(fleet, "record", start_on)
    for host, answer in recorded.items():
        if answer["late_ns"] > _LATE_NS and not request["steps"]:
            host.reason = f"it began {format_duration(answer['late_ns'])} late"
    fleet.is_recording = False
    agent_requests.compare_clocks(fleet)
    if first is None:
        return ["the processes' step numbers are far apart, so each began at its own next step"]
    began = sorted({number for answer in recorded.values() for number in answer["first_steps"]})
    if first and len(began) > 1:
        return [
            f"some processes were past step {first} already, so they began at steps {began[0]} to {began[-1]}"
        ]
    return []


def snapshot(fleet: Fleet, request: Message) -> list[Message]:
    """Returns the last moments of the workers that vanished."""
    fleet.connect()
    fleet.has_begun = True
    # Before comparing clocks, since workers go on overwriting their rings while we wait.
    answers = agent_requests.ask(fleet, "snapshot", lambda host: request)
    agent_requests.compare_clocks(fleet)
    return [worker | {"host": host.name} for host, answer in answers.items() for worker in answer["vanished"]]
