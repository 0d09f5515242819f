"""What sample records decode to, and what is said to be missing from them."""

import pytest

from forksafe_prof._export.sample_results import sample_shortfalls, sampled_until
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.sample import WAITS, Sample, SampledFrame
from forksafe_prof._spool.sample_records import SampleDecoder

MS_NS = 1_000_000
TID = 7


def text(words):
    return bodies.U32.pack(len(words)) + words.encode()


class Records:
    """Times are in milliseconds. Node 1 is line 11 of `f`."""

    def __init__(self):
        self.samples = []
        self.decoder = SampleDecoder(self.samples.append, {})
        self.begin(1)

    def put(self, kind, body):
        self.decoder.handlers[kind](TID, 0, body)

    def sampling(self, since, period=10, begins_anew=False, slowed_by=0):
        body = bodies.SAMPLING.pack(since * MS_NS, period * MS_NS, 1500, begins_anew, slowed_by, 0)
        self.put(layout.SAMPLING, body + text(""))

    def begin(self, since):
        self.sampling(since, begins_anew=True)
        self.put(layout.FRAME, bodies.FRAME.pack(1, 10) + text("f") + text("a.py"))
        self.put(layout.NODES, bodies.NODE.pack(1, 0, 1, 11))

    def state(self, since, wait="core", running=0, native=0, node=1, flags=0):
        shares = (round(share * layout.WHOLE_SHARE) for share in (native, running))
        self.put(
            layout.STATE, bodies.STATE.pack(since * MS_NS, 0, node, *shares, WAITS.index(wait), 0, flags, 0)
        )

    def tick(self, at, due):
        self.put(layout.TICK, bodies.TICK.pack(at * MS_NS, due * MS_NS))

    def finish(self, end):
        self.decoder.finish(sampled_until(self.decoder, end * MS_NS))
        return list(sample_shortfalls(self.decoder, MS_NS, end * MS_NS, 100))

    def stretches(self):
        return [(sample.since_ns // MS_NS, sample.until_ns // MS_NS) for sample in self.samples]


@pytest.fixture
def records():
    return Records()


def test_a_state_holds_until_the_next_and_its_shares_are_of_that_time(records):
    records.state(1, running=0.5, native=2)
    records.state(101, "sleep")
    records.state(201, flags=layout.HAS_ENDED)
    records.tick(300, 310)
    assert records.finish(300) == [] and records.decoder.cores == 1.5
    stack = records.samples[0].stack
    assert records.samples[0].frames == (SampledFrame("f", "a.py", 10, 11),)
    assert records.samples == [
        Sample(TID, MS_NS, 101 * MS_NS, stack, 50 * MS_NS, "core", native_ns=200 * MS_NS),
        Sample(TID, 101 * MS_NS, 201 * MS_NS, stack, 0, "sleep"),
    ]


@pytest.mark.parametrize(
    ("end", "until", "missing"), [(1200, 1200, ""), (3000, 1000, "no samples in its last 2")]
)
def test_the_last_state_is_carried_only_to_an_end_before_the_next_look(records, end, until, missing):
    records.state(1, "sleep")
    records.tick(1000, 1250)
    assert "".join(records.finish(end))[: len(missing) or None] == missing
    assert records.stretches() == [(1, until)]


@pytest.mark.parametrize(("since", "gaps"), [(100, 0), (2100, 1)], ids=["a new chunk", "a gap"])
def test_no_state_is_carried_past_a_new_beginning(records, since, gaps):
    records.state(1)
    records.tick(100, 110)
    records.begin(since)
    records.state(since)
    records.tick(3000, 3010)
    assert [reason[:16] for reason in records.finish(3000)] == ["no samples for 2"] * gaps
    assert records.stretches() == [(1, 100), (since, 3000)]


def test_slower_sampling_and_torn_stacks_are_named(records):
    records.state(1, running=1)
    records.sampling(1000, period=80, slowed_by=layout.SLOWED_BY_LOAD)
    records.state(1801, running=1, flags=layout.IS_TORN)
    records.tick(2001, 2081)
    slowed, torn = records.finish(2001)
    assert "sampled less often" in slowed and slowed.endswith("the machine was short of cores")
    assert torn.startswith("10% of its running time has unsure outer frames")


def test_a_node_that_is_its_own_caller_is_damage(records):
    with pytest.raises(KeyError):
        records.put(layout.NODES, bodies.NODE.pack(2, 2, 1, 11))
    with pytest.raises(KeyError):
        records.state(1, node=2)
