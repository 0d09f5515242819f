"""The conversations that a command has with its agents. `_cli/commands/agent.py` has the other side."""

import base64
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from forksafe_prof._base.errors import describe
from forksafe_prof._base.units import MS_NS, format_size
from forksafe_prof._control.cluster.clock import Offset
from forksafe_prof._control.cluster.fleet import Conversation, Fleet, Host, HostError
from forksafe_prof._control.cluster.wire import Message
from forksafe_prof._formats.free_space import Margin
from forksafe_prof._native import core

_TIMED_AT_ONCE = 8  # hosts; with more, answers would queue here, which widens the uncertainty
_FEWEST_TRIPS, _MOST_TRIPS = 4, 32
_TIMING_NS = 100 * MS_NS
_DAMAGED = "its trace was damaged on the way"


@dataclass
class HostRecording:
    """A host's recording, saved here."""

    files: list[str]  # in the order of `summary["files"]`, which has their names on the host
    summary: Message  # as `--json` prints it there
    zero_ns: int  # the moment of `ts` 0, on the host's monotonic clock


def job_is_running(summary: Message) -> bool:
    """Whether a process of that host outlived the capture. It may write to the same disk as we do."""
    return any(process["outcome"] == "traced" for process in summary["processes"])


def ask(fleet: Fleet, kind: str, fields: Callable[[Host], Message]) -> dict[Host, Message]:
    """A request to every live host. Returns the answers in the hosts' order."""
    answers = {}

    def conversation(host: Host) -> Conversation:
        host.send(kind, **fields(host))
        while (message := (yield))["kind"] == "progress":
            _note_progress(host, message)
        answers[host] = message

    fleet.converse(conversation)
    return {host: answers[host] for host in fleet.live}


def _note_progress(host: Host, message: Message) -> None:
    host.activity, host.spool = (str(message["label"]), float(message["fraction"])), message["spool"]


def compare_clocks(fleet: Fleet) -> None:
    def conversation(host: Host) -> Conversation:
        trips: list[Offset] = []
        end_ns = core.now_ns() + _TIMING_NS
        while len(trips) < _FEWEST_TRIPS or (len(trips) < _MOST_TRIPS and core.now_ns() < end_ns):
            sent_ns = core.now_ns()
            host.send("clock")
            answer = yield
            trips.append(Offset.of_round_trip(sent_ns, answer["now_ns"], host.heard_ns))
        host.clock.append(Offset.narrowest(trips))

    fleet.converse(conversation, _TIMED_AT_ONCE)


def fetch(fleet: Fleet, folder: str, per_process: bool) -> dict[Host, HostRecording]:
    """Has each host export what it recorded, and saves that in `folder`, still compressed."""
    recordings, numbers, summaries = {}, count(), list[Message]()
    margin = Margin(lambda: any(map(job_is_running, summaries)))

    def conversation(host: Host) -> Conversation:
        host.send("export", per_process=per_process)
        while (answer := (yield))["kind"] == "progress":
            _note_progress(host, answer)
        summaries.append(answer["summary"])
        files, done, total = [], 0, sum(answer["sizes"])
        for size in answer["sizes"]:
            files.append(os.path.join(folder, f"{next(numbers)}.json.gz"))
            checksum = 0
            with margin.create(files[-1]) as file:
                while (piece := (yield))["kind"] == "piece":
                    data = base64.b64decode(piece["data"])
                    if not 0 < len(data) <= size - file.tell():  # or a bad agent could fill our disk
                        raise HostError(_DAMAGED)
                    checksum, done = zlib.crc32(data, checksum), done + file.write(data)
                    host.activity = (f"sending, {format_size(done)} of {format_size(total)}", done / total)
                if (file.tell(), checksum) != (size, piece["checksum"]):
                    raise HostError(_DAMAGED)
        host.activity = ("received", 1)
        recordings[host] = HostRecording(files, answer["summary"], answer["zero_ns"])

    def saving(host: Host) -> Conversation:
        try:
            yield from conversation(host)
        except OSError as error:
            raise HostError(f"its trace cannot be saved here, in {folder}: {describe(error)}") from None

    fleet.converse(saving)
    return {host: recordings[host] for host in fleet.live}
