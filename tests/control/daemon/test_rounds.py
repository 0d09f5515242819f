"""How a round ends when a worker stays silent, with the daemon's clock stepped by hand."""

import json
import os

from forksafe_prof._base.units import MS_NS
from forksafe_prof._control.daemon.service import Peer, Service
from forksafe_prof._spool import messages

WORKER = {"worker": "1-1", "ppid": "1", "lineage": "1:1", "namespace": "0"}
DEADLINE_NS = 500 * MS_NS


class Poll:
    """A round that began at time 0."""

    def __init__(self, *pids):
        self._sent = []
        self.service = Service("/nowhere", self._send, 0)
        for pid in pids:
            self._say(pid, "hello", WORKER, 0)
        self._say(0, "poll", {"timeout_ns": str(DEADLINE_NS)}, 0)

    def _send(self, route, data):
        self._sent.append(messages.decode(data))
        return True

    def _say(self, pid, kind, fields, now_ns):
        self.service.handle(Peer(b"%d" % pid, os.geteuid(), pid), messages.encode(kind, fields), now_ns)

    def answer(self, pid, now_ns):
        (round_id,) = {fields["round"] for kind, fields in self._sent if kind == "look"}
        self._say(pid, "report", WORKER | {"round": round_id, "state": "armed"}, now_ns)

    def states_at(self, now_ns):
        """None while the round goes on."""
        self.service.advance(now_ns)
        replies = [json.loads(fields["workers"]) for kind, fields in self._sent if kind == "reply"]
        return {int(worker["pid"]): worker["state"] for worker in replies[0]} if replies else None


def test_a_worker_that_died_is_given_up_once_answers_pause_and_not_at_the_deadline(lab):
    dying = lab.start("hear()")
    poll = Poll(os.getpid(), dying.pid)
    dying.finish()
    poll.answer(os.getpid(), 15 * MS_NS)
    assert poll.states_at(25 * MS_NS) is None
    due_ns = poll.service.advance(25 * MS_NS)
    assert due_ns < 50 * MS_NS
    assert poll.states_at(due_ns) == {os.getpid(): "armed", dying.pid: "exited"}


def test_answers_do_not_put_off_the_deadline_for_a_silent_worker(lab):
    silent = lab.start("hear()")
    poll = Poll(os.getpid(), silent.pid)
    poll.answer(os.getpid(), DEADLINE_NS - 1)
    assert poll.states_at(DEADLINE_NS - 1) is None
    assert poll.service.advance(DEADLINE_NS - 1) == DEADLINE_NS
    assert poll.states_at(DEADLINE_NS) == {os.getpid(): "armed", silent.pid: "unresponsive"}
