"""A spent budget drops details and slows the sampler, and both recover. It never ends the capture."""

import ctypes
import textwrap

import pytest

from forksafe_prof._spool import layout
from tests.worker.collectors.sampled import load_with_sampler_source

# `fill_to` stands in for other writers, and for thinning.
IN_A_CAPTURE = """
import forksafe_prof as fp, os
from forksafe_prof._spool import layout
from forksafe_prof._worker import lifecycle
def fill_to(share):
    capture.control.adjust(int(share * capture.max_bytes) - capture.used_bytes(), 0, 0)
def dropped():
    return sum(loss.dropped for loss in capture.losses()[0])
def flood(mark=lambda: fp.instant("flood")):
    before = dropped()
    while dropped() == before:
        for _ in range(100): mark()
def await_room(mark=lambda: fp.instant("probe")):
    fill_to(0.1)
    wait_for(lambda: dropped() == (mark(), dropped())[1])
with fp.trace("t.json", max_size="400KB", {options}):
    capture = lifecycle.current_worker().recording.capture
{code}
    assert not capture.has_ended()
    fill_to(0.1)
"""


def record(lab, code, options="python='off'"):
    code = textwrap.indent(textwrap.dedent(code), "    ")
    out = lab.run(IN_A_CAPTURE.format(code=code, options=options))
    return lab.trace("t.json"), out


def test_a_flood_takes_only_part_of_the_budget_and_each_lost_event_is_counted(lab):
    code = """
    for _ in range(30_000): fp.instant("flood")
    tell(capture.used_bytes(), dropped(), capture.shortages())
    """
    trace, out = record(lab, code)
    used, dropped, shortages = map(int, out.split())
    (process,) = trace.processes.values()
    assert 260_000 < used <= 320_000 and shortages == layout.SHORTAGE_OF_DETAILS
    assert process["dropped"] == dropped and "--max-size" in process["reason"]
    assert dropped == pytest.approx(30_000 - len(trace.find(name="flood")), abs=20)  # collections too


def test_spans_keep_their_own_ends_across_a_gap(lab):
    code = """
    (ends_in_gap := fp.span("ends in the gap")).__enter__()
    with fp.span("across"):
        flood()
        fill_to(1)
        ends_in_gap.__exit__()
        with fp.span("within the gap"): pass
        with fp.span("begins in the gap"):
            await_room()
            with fp.span("after"): pass
    fp.instant("last")
    """
    trace, _ = record(lab, code)
    spans = {span["name"]: span for span in trace.spans()}
    assert len(spans) == len(trace.spans()) and {
        name: span.get("args") or {} for name, span in spans.items()
    } == {
        "ends in the gap": {},
        "across": {},
        "begins in the gap": {"fsprof.began_earlier": True},
        "after": {},
    }
    ends = {name: span["ts"] + span["dur"] for name, span in spans.items()}
    assert sorted(ends, key=ends.get) == ["ends in the gap", "after", "begins in the gap", "across"]


def test_steps_go_on_in_a_gap_and_none_stands_for_those_that_were_dropped(lab):
    code = """
    flood()
    for _ in range(10): fp.step()
    flood(fp.step)
    last_dropped = lifecycle.core.steps_done()
    await_room()
    for _ in range(3): fp.step()
    flood(fp.step)
    tell(last_dropped)
    """
    trace, out = record(lab, code)
    steps = {int(step["name"].partition("#")[2]): step for step in trace.steps()}
    assert {*range(11), int(out) + 1, int(out) + 2} <= steps.keys() and int(out) not in steps
    (probe,) = trace.find(name="probe")
    assert not any(step["ts"] < probe["ts"] < step["ts"] + step["dur"] for step in steps.values())
    assert not any("fsprof.unfinished" in step.get("args", {}) for step in steps.values())


def test_exact_calls_come_back_after_a_gap_with_their_names(lab):
    code = """
    def early(): pass
    def first_met_in_the_gap(): pass
    flood(early)
    fill_to(1)
    first_met_in_the_gap()
    fill_to(0.1)
    wait_for(lambda: capture.used_bytes() > 0.12 * capture.max_bytes)
    first_met_in_the_gap()
    """
    trace, _ = record(lab, code, "python='calls', min_call=0")
    names = [call["name"] for call in trace.find(cat="python_function")]
    assert names.count("first_met_in_the_gap") == 1 and "(its name was lost)" not in names


def test_one_event_that_is_too_large_costs_only_itself(lab):
    code = """
    with fp.span("large", **{f"key{number}": "x" * 200 for number in range(2000)}): pass
    for _ in range(1000): fp.instant("small")
    """
    trace, _ = record(lab, code)
    (process,) = trace.processes.values()
    assert (len(trace.find(name="small")), process["dropped"]) == (1000, 1)


def test_a_sampler_lets_go_of_definitions_that_would_tie_up_the_budget(lab):
    code = """
    from forksafe_prof._spool import bodies, segments
    def frames_by_epoch():
        found = []
        for path in next(iter(segments.segments_by_worker(capture.path).values())):
            with open(path, "rb") as file:
                for kind, _, _, body in segments.Segment(file.read()).records():
                    if kind == layout.SAMPLING and bodies.SAMPLING.unpack_from(body)[3]: found.append(0)
                    if kind == layout.FRAME and b"new_" in body: found[-1] += 1
        return found
    number = 0
    while sum(frames_by_epoch()) < 100:
        for number in range(number + 1, number + 30):
            name = f"new_{number}".ljust(150, "_")
            exec(f"def {name}(): sum(range(100_000))\\n{name}()")
    tell(max(frames_by_epoch()))
    """
    _, out = record(lab, code, "rate=1000")
    assert int(out) < 60  # a fifth of the budget, between the fewest writers, holds 25


def test_the_sampler_slows_near_the_end_of_the_budget_and_is_back_once_there_is_room(lab):
    code = """
    from forksafe_prof._spool import bodies, segments
    def await_slowing(is_wanted):
        while True:
            paths = segments.segments_by_worker(capture.path).popitem()[1]
            records = [r for path in paths for r in segments.Segment(open(path, "rb").read()).records()]
            causes = [bodies.SAMPLING.unpack_from(r[3])[4] for r in records if r[0] == layout.SAMPLING]
            if causes and (causes[-1] == layout.SLOWED_BY_BUDGET) == is_wanted: return
    import warnings; warnings.simplefilter("ignore")
    await_slowing(False)
    fill_to(0.991)  # for a period of over five minutes
    await_slowing(True)
    assert capture.shortages() & layout.SHORTAGE_OF_SAMPLES
    fill_to(0.1)
    await_slowing(False)
    """
    record(lab, code, "rate=50")


# Workers that write as busy ones do, and nobody thins.
STEPPED_BUDGET = """
#include "record/budget.c"
uint32_t control_file_count(const Control *control) { return control->header->segment_count; }
/* Returns for how long the budget lasts, up to `until_s`; the period then, and the most bytes held unused. */
double run(uint64_t budget, int workers, double bytes_per_look, double until_s,
           double *period_s, double *unused) {
    ControlHeader header = {.writer_count = workers};
    Control control = {&header};
    SegmentWriter writer = {.control = &control, .budget_bytes = budget};
    double now_s = 1000, left = 0;
    for (; now_s < 1000 + until_s; now_s += *period_s = 0.01 * budget_slowdown(&writer)) {
        for (left -= bytes_per_look; left < 0; left += writer.next.size) {
            writer.next.size = budget_segment_bytes(&writer, now_s * 1e9);
            writer.opened_ns = now_s * 1e9;
            header.segment_count += workers;
            if ((header.used_bytes += workers * writer.next.size) > budget) return now_s - 1000;
        }
        *unused = Py_MAX(*unused, workers * left);
    }
    return until_s;
}
"""


@pytest.fixture(scope="module")
def unthinned(tmp_path_factory):
    run = load_with_sampler_source(tmp_path_factory.mktemp("budget"), STEPPED_BUDGET).run
    run.restype = ctypes.c_double

    def step(budget, workers, until_s, bytes_per_look=80):
        period_s, unused = ctypes.c_double(), ctypes.c_double()
        figures = ctypes.c_uint64(budget), workers, ctypes.c_double(bytes_per_look), ctypes.c_double(until_s)
        return run(*figures, ctypes.byref(period_s), ctypes.byref(unused)), period_s.value, unused.value

    return step


def test_a_small_budget_lasts_for_hours_and_has_a_look_in_each_second_of_the_first_minute(unthinned):
    assert unthinned(2 * 10**6, 9, 3 * 3600)[0] == 3 * 3600
    assert unthinned(2 * 10**6, 9, 60)[1] < 1


def test_segments_in_use_hold_a_small_part_of_the_budget(unthinned):
    assert unthinned(2 * 10**6, 9, 60)[2] < 0.15 * 2 * 10**6
    assert unthinned(10**9, 256, 60, bytes_per_look=10_000)[2] < 0.2 * 10**9
    assert unthinned(10**9, 1, 600)[2] < 20 * 8000  # seconds of its samples, so that they can be thinned soon


def test_a_round_of_thinning_frees_the_disk_space_that_ended_writers_had_announced(lab):
    code = """
    from forksafe_prof._thinning import rounds
    with open(f"{capture.path}/control", "r+b") as control:
        control.seek(80)  # the bytes of the segments that are being made
        control.write((1 << 60).to_bytes(8, "little"))
    rounds.thin(capture, lifecycle.core.now_ns())
    for _ in range(1000): fp.instant("kept")
    """
    trace, _ = record(lab, code)
    assert len(trace.find(name="kept")) == 1000
