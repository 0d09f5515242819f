"""Spans, instants, counters, steps and collections, as they come out in the trace."""

import asyncio
import inspect
import pickle

import pytest

import forksafe_prof
from forksafe_prof import span


def end(event):
    return round(event["ts"] + event["dur"], 3)


def contains(outer, inner):
    return outer["tid"] == inner["tid"] and outer["ts"] <= inner["ts"] and end(inner) <= end(outer)


def test_spans_of_threads_nest_on_their_own_named_rows(lab):
    trace = lab.record("""
        import threading, forksafe_prof as fp
        both = threading.Barrier(2)
        shared = fp.span("outer")
        def work():
            with shared:
                both.wait()
                with fp.span("inner", tid=threading.get_native_id()):
                    both.wait()
        threads = [threading.Thread(target=work, name=name) for name in ("left", "right")]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """)
    inners = trace.spans(name="inner")
    assert sorted(map(trace.track_name, inners)) == ["left", "right"]
    for inner in inners:
        (outer,) = trace.spans(name="outer", tid=inner["args"]["tid"])
        assert contains(outer, inner)


INTERLEAVED = """
    import asyncio, forksafe_prof as fp

    @fp.span("request")
    async def request(number, turns):
        with fp.span("query", number=number):
            for _ in range(turns):
                await asyncio.sleep(0)
            fp.instant(f"answer {number}")

    async def main():
        for _ in range(20):
            await asyncio.gather(request(0, 4), request(1, 1), request(2, 6))

    def rows(name):
        with fp.span(name):
            yield

    with fp.span("loop"):
        asyncio.run(main())
    first, second = rows("first"), rows("second")
    next(first), next(second), list(first), list(second)
"""


def test_interleaved_tasks_and_generators_do_not_nest_in_each_other(lab, perfetto):
    trace = lab.record(INTERLEAVED)
    requests, queries = trace.spans(name="request"), trace.spans(name="query")
    assert len(requests) == len(queries) == 60
    for query in queries:
        assert sum(contains(request, query) for request in requests) == 1
        assert sum(contains(other, query) for other in queries) == 1
    for answer in trace.find(ph="i"):
        (query,) = (query for query in queries if contains(query, answer | {"dur": 0}))
        assert answer["name"] == f"answer {query['args']['number']}"
    assert {trace.track_name(query) for query in queries} == {f"MainThread task {n}" for n in (1, 2, 3)}
    assert trace.spans(name="first")[0]["tid"] != trace.spans(name="second")[0]["tid"]
    assert perfetto.errors(trace.path) == []


def test_any_text_and_any_object_gives_a_trace_that_perfetto_loads(lab, perfetto):
    trace = lab.record(r"""
        import forksafe_prof as fp
        class Hostile:
            def __repr__(self): raise SystemExit(5)
            __str__ = __float__ = __repr__
        for text in ('a "quote"', "two\nlines\0", "lone \ud800", "C:\\folder\\", "żółw 🐢", "x" * 1_000_000):
            with fp.span(text, **{"value": text, text: 1}):
                fp.instant(text)
                fp.counter(text, 1)
        fp.set_role("a\x1b[31m \udc80\\")
        with fp.span(Hostile(), bad=Hostile(), big=2**70, nan=float("nan"), no=None, yes=True, pi=3.5, l=[1]):
            fp.counter("odd", Hostile())
    """)
    *texts, odd = trace.spans()
    cut = "x" * 65536 + "... (934464 more characters)"
    expected = ['a "quote"', "two\nlines\0", r"lone \ud800", "C:\\folder\\", "żółw 🐢", cut]
    assert [(s["name"], s["args"]) for s in texts] == [(text, {"value": text, text: 1}) for text in expected]
    assert [event["name"] for event in trace.find(ph="i")] == [*expected, "odd = <Hostile object>"]
    assert odd["name"] == odd["args"].pop("bad") == "<Hostile object>"
    assert odd["args"] == {"big": str(2**70), "nan": "nan", "no": None, "yes": True, "pi": 3.5, "l": "[1]"}
    assert perfetto.errors(trace.path) == []


def test_spans_that_cross_the_edges_of_the_window_are_kept_and_marked(lab):
    lab.run("""
        import forksafe_prof as fp
        class Touchy:
            def __repr__(self): tell("repr was called")
        inner = fp.span("crosses the end")
        with fp.span("around", epoch=3, model=Touchy()):
            with fp.trace("t.json"):
                inner.__enter__()
    """)
    around, inner = lab.trace("t.json").spans()
    assert around["args"] == {
        "epoch": 3,
        "model": "<Touchy object>",
        "fsprof.began_earlier": True,
        "fsprof.unfinished": True,
    }
    assert inner["args"] == {"fsprof.unfinished": True}
    assert contains(around, inner)


def test_counters_steps_and_collections(lab):
    trace = lab.record("""
        import fractions, gc, forksafe_prof as fp
        for loss in (2, fractions.Fraction(1, 2), float("nan")):
            with fp.span("body"):
                fp.counter("loss", loss)
            fp.step()
        with fp.span("collect"):
            gc.collect()
    """)
    assert [event["args"]["value"] for event in trace.find(ph="C", name="loss")] == [2, 0.5]
    assert len(trace.find(name="loss = nan")) == 1
    steps = [event for event in trace.spans() if event["name"].startswith("ProfilerStep#")]
    assert [step["name"][-1] for step in steps] == ["0", "1", "2", "3"]
    assert [list(step["args"]) for step in steps] == [["fsprof.began_earlier"], [], [], ["fsprof.unfinished"]]
    for step, body in zip(steps, trace.spans(name="body"), strict=False):
        assert contains(step, body | {"tid": step["tid"]})
    (collect,) = trace.spans(name="collect")
    pauses = [e for e in trace.find(cat="gc") if contains(collect, e | {"tid": collect["tid"]})]
    assert [pause["args"]["generation"] for pause in pauses] == [2]


def test_a_decorated_function_keeps_its_kind_and_its_behaviour():
    closed = []

    @span("f")
    def plain(a, *, b):
        """Doc."""
        return a + b

    @span
    def echo():
        return (yield 1)

    @span("g")
    async def stream():
        try:
            yield (yield 1)
        except KeyError:
            yield "caught"
        finally:
            closed.append(True)

    async def drive():
        items = stream()
        seen = [await items.asend(None), await items.asend("sent"), await items.athrow(KeyError())]
        await items.aclose()
        return seen

    assert (plain(1, b=2), plain.__doc__, str(inspect.signature(plain))) == (3, "Doc.", "(a, *, b)")
    generator = echo()
    assert inspect.isgeneratorfunction(echo) and next(generator) == 1
    with pytest.raises(StopIteration, match="back"):
        generator.send("back")
    assert inspect.isasyncgenfunction(stream)
    assert (asyncio.run(drive()), closed) == ([1, "sent", "caught"], [True])
    with pytest.raises(ZeroDivisionError), span("passes it on"):
        raise ZeroDivisionError


def test_the_public_callables_pickle_by_name():
    for name in forksafe_prof.__all__:
        assert pickle.loads(pickle.dumps(getattr(forksafe_prof, name))) is getattr(forksafe_prof, name)


def test_a_spans_methods_act_as_usual_and_hide_no_cycle(lab):
    trace = lab.record("""
        import contextlib, gc, weakref
        from forksafe_prof import span

        plain = span("plain")
        enter, leave = plain.__enter__, plain.__exit__
        assert enter.__self__ is plain and leave.__name__ == "__exit__" and enter() is plain
        with contextlib.suppress(TypeError):
            enter(1)
            raise SystemExit("it took an argument")
        del plain, enter
        with contextlib.ExitStack() as stack:
            stack.push(leave)
            stack.enter_context(span("stacked"))

        class Owner:
            def steps(self):
                with span("cyclic", owner=self):
                    yield

        owner = Owner()
        owner.running = owner.steps()
        next(owner.running)
        gone = weakref.ref(owner)
        del owner
        gc.collect()
        assert gone() is None
    """)
    assert [(span["name"], "fsprof.unfinished" in span.get("args", {})) for span in trace.spans()] == [
        ("plain", False),
        ("stacked", False),
        ("cyclic", False),
    ]
