"""The stack sampler."""

import json

import pytest


@pytest.mark.timeout(0)
def test_sampled_shares_match_measured_ones_beside_a_call_that_releases_the_gil(lab):
    """Both phases are shorter than the switch interval: a sampler that waits for the GIL sees no Python.

    The shares are of CPU time, which a stall does not add to. The run lasts for a number of samples.
    """
    program = """
        import hashlib, itertools, json, time, forksafe_prof as fp
        from forksafe_prof._worker.fork.hooks import protocol
        data = bytes(200_000)
        def in_python():
            for _ in itertools.repeat(None, 30_000): pass  # allocates nothing, which a sanitizer would slow
        def in_hashlib():
            hashlib.sha256(data).digest()
        spent = {"in_python": 0, "in_hashlib": 0}
        with fp.trace("t.json", rate=2000):
            samples_taken = list(protocol.threads._wanted)[-1].callbacks_done
            for sampled_turns in range(3000):
                if sampled_turns % 100 == 0: tell()
                before = samples_taken()
                while samples_taken() == before:
                    for phase in (in_python, in_hashlib):
                        began = time.thread_time()
                        phase()
                        spent[phase.__name__] += time.thread_time() - began
        tell(json.dumps(spent))
    """
    output = lab.run_long(program, beats=30)
    measured, trace = json.loads(output), lab.trace("t.json")
    sampled = {name: sum(event["args"]["cpu_us"] for event in trace.samples(name=name)) for name in measured}
    shares = [times["in_python"] / sum(times.values()) for times in (sampled, measured)]
    print(shares)
    assert abs(shares[0] - shares[1]) < 0.05, shares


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
