"""The stack sampler."""

import json
import statistics

import pytest


def overlap_us(one, other):
    return max(min(one["ts"] + one["dur"], other["ts"] + other["dur"]) - max(one["ts"], other["ts"]), 0)


def share_in_python(times):
    return times["in_python"] / sum(times.values())


@pytest.mark.timeout(0)
def test_sampled_shares_match_measured_ones_beside_a_call_that_releases_the_gil(lab):
    """Both phases are shorter than the switch interval: a sampler that waits for the GIL sees no Python.

    The program's clock must not be a CPU clock. Reading one lets the kernel switch threads, so on a busy
    machine most samples would fall between the phases. A stall spoils one round, which the median ignores.
    By chance alone, a round of 100 samples is off by about 5 points, and the median of 60 by under 1.
    """
    program = """
        import hashlib, itertools, json, time, forksafe_prof as fp
        from forksafe_prof._worker.fork.hooks import protocol
        data = bytes(200_000)
        def in_python():
            for _ in itertools.repeat(None, 30_000): pass  # allocates nothing, which a sanitizer would slow
        def in_hashlib():
            hashlib.sha256(data).digest()
        def run_until_sampled(spent):
            before = samples_taken()
            while samples_taken() == before:
                for phase in (in_python, in_hashlib):
                    began = time.perf_counter()
                    phase()
                    spent[phase.__name__] += time.perf_counter() - began
        rounds = [{"in_python": 0, "in_hashlib": 0} for _ in range(60)]
        with fp.trace("t.json", rate=1000):
            samples_taken = list(protocol.threads._wanted)[-1].callbacks_done
            for spent in rounds:
                tell()
                with fp.span("round"):
                    for _ in range(100): run_until_sampled(spent)
        tell(json.dumps(rounds))
    """
    rounds, trace = json.loads(lab.run_long(program, beats=60)), lab.trace("t.json")
    samples = {name: trace.samples(name=name) for name in rounds[0]}
    errors = []
    for span, measured in zip(trace.spans(name="round"), rounds, strict=True):
        sampled = {name: sum(overlap_us(span, event) for event in samples[name]) for name in measured}
        errors.append(share_in_python(sampled) - share_in_python(measured))
    print(f"median error: {statistics.median(errors):+.3f}")
    assert abs(statistics.median(errors)) < 0.05, errors


SAMPLED_TWICE = """
    from forksafe_prof._worker.fork.hooks import protocol
    def sampled_twice():
        thread = list(protocol.threads._wanted)[-1]
        enough = thread.callbacks_done() + 3
        wait_for(lambda: thread.callbacks_done() >= enough)
"""


def test_every_thread_is_sampled_with_its_whole_stack_and_none_of_ours(lab):
    trace = lab.record(
        SAMPLED_TWICE
        + """
    import threading, forksafe_prof as fp
    @fp.span("decorated")
    def outer(): inner()
    def inner(): sampled_twice()
    thread = threading.Thread(target=outer, name="helper")
    thread.start()
    thread.join()
    """
    )
    (outer,), (inner,) = trace.samples(name="outer"), trace.samples(name="inner")
    assert trace.track_name(inner) == "helper samples"
    assert outer["ts"] <= inner["ts"] and inner["dur"] <= outer["dur"]
    assert inner["args"]["file"].endswith("program0.py")
    assert {trace.track_name(event) for event in trace.samples()} == {"helper samples", "MainThread samples"}
    assert not [event for event in trace.samples() if "/forksafe_prof/" in event["args"]["file"]]


def test_a_call_that_keeps_the_gil_is_weighed_by_its_length(lab):
    trace = lab.record(
        SAMPLED_TWICE
        + """
    import ctypes, forksafe_prof as fp
    usleep = ctypes.PyDLL(None).usleep
    def keeps_the_gil():
        with fp.span("measured"):
            usleep(400_000)
        sampled_twice()
    keeps_the_gil()
    """
    )
    sampled = sum(event["dur"] for event in trace.samples(name="keeps_the_gil"))
    assert sampled >= trace.spans(name="measured")[0]["dur"]


def test_python_off_keeps_spans_and_says_why_there_are_no_samples(lab):
    trace = lab.record(
        "import forksafe_prof, time\nwith forksafe_prof.span('s'): time.sleep(0.1)", "--python", "off"
    )
    (process,) = trace.processes.values()
    assert (len(trace.spans()), trace.samples()) == (1, [])
    assert process["collectors"]["python"] == "switched off by the python option"
