"""`--python calls` beside other tools, and what it leaves behind."""

import sys
import textwrap

import pytest

from tests.programs import AWAIT_WORK
from tests.worker.collectors.calls.support import calls, tree_of

HAS_MONITORING = sys.version_info >= (3, 12)


def compare(lab, program, setup=""):
    """Runs it without us and with us. Returns its output, which must be the same, and the trace.

    `setup` comes before the capture, since a large import is far more calls than the rest.
    """
    begin = "import forksafe_prof as fp; ours = fp.trace('t.json', python='calls', min_call=0).__enter__()"
    script = lab.script("\n".join([setup, begin, textwrap.dedent(program), "ours.__exit__()"]))
    bare, traced = (lab.spawn(lab.python, script, env={"FSPROF": on}).finish() for on in ("0", None))
    assert traced.stdout == bare.stdout and bare.stdout
    return bare.stdout, lab.trace("t.json")


def state(trace):
    (process,) = trace.processes.values()
    assert process["collectors"]["python"] == "ok" or process["collectors"]["python"] in process["reason"]
    return process["collectors"]["python"]


def test_the_programs_profilers_see_what_they_would_without_us(lab):
    _, trace = compare(
        lab,
        """
        def leaf(): pass
        def work(): leaf(); len("")
        def before(): leaf()
        before()
        tell(sys.getprofile())
        try: sys.setprofile()
        except TypeError as error: tell(error)
        heard = []
        sys.setprofile(lambda frame, event, arg: heard.append(event))
        work()
        sys.setprofile(None)
        tell(heard)
        for profiler in (cProfile.Profile(), profile.Profile()):
            profiler.runcall(work)
            rows = pstats.Stats(profiler).stats
            tell(sorted((key[2].split(" at ")[0], row[0]) for key, row in rows.items()))
        """,
        "import cProfile, pstats, sys, warnings; warnings.simplefilter('ignore'); import profile",
    )
    assert tree_of(trace, "before") == "leaf"
    if HAS_MONITORING:
        assert state(trace) == "ok" and len(calls(trace, name="work")) == 3
    else:
        assert "profile hook" in state(trace)


@pytest.mark.skipif(HAS_MONITORING, reason="only 3.11 has one hook for all profilers")
def test_a_thread_is_traced_again_once_the_programs_profiler_has_left(lab):
    lab.run(f"""{AWAIT_WORK}
        import cProfile, forksafe_prof as fp
        def during(): pass
        def after(): pass
        profiler = cProfile.Profile()
        profiler.enable()
        with fp.trace("t.json", python="calls", min_call=0):
            during()
            profiler.disable()
            await_work(2)
            after()
        assert any(getattr(row.code, "co_name", "") == "during" for row in profiler.getstats())
    """)
    trace = lab.trace("t.json")
    assert calls(trace, name="after") and not calls(trace, name="during") and "profile hook" in state(trace)


def test_a_debugger_stops_where_it_would(lab):
    output, trace = compare(
        lab,
        """
        def leaf(value):
            return value + 1
        def work():
            leaf(1)
            leaf(2)
        said = io.StringIO()
        typed = io.StringIO("s\\np value\\nr\\nn\\nc\\n")
        debugger = pdb.Pdb(stdin=typed, stdout=said, nosigint=True, readrc=False)
        debugger.runcall(work)
        tell(said.getvalue())
        """,
        "import io, pdb",
    )
    assert "--Return--" in output and tree_of(trace, "work") == "leaf leaf" and state(trace) == "ok"


@pytest.mark.parametrize("core", ["ctrace", *["sysmon"] * HAS_MONITORING])
def test_coverage_counts_the_same_lines(lab, core):
    pytest.importorskip("coverage")
    (lab.folder / "measured.py").write_text("def leaf(flag):\n    if flag:\n        return 1\n    return 2\n")
    lab.env["COVERAGE_CORE"] = core
    output, trace = compare(
        lab,
        """
        measure.start()
        import measured
        def work(): measured.leaf(True); measured.leaf(True)
        work()
        measure.stop()
        tell(measure.analysis2(measured.__file__)[3])
        """,
        "import coverage; measure = coverage.Coverage(data_file=None, include='*/measured.py')",
    )
    assert output == "[4]\n" and tree_of(trace, "work") == "leaf leaf" and state(trace) == "ok"


@pytest.mark.skipif(not HAS_MONITORING, reason="sys.monitoring came with 3.12")
def test_the_program_gets_any_tool_number_that_it_asks_for(lab):
    _, trace = compare(
        lab,
        """
        import sys
        def before(): pass
        def after(): pass
        before()
        heard = []
        for tool in range(6): sys.monitoring.use_tool_id(tool, "host")
        def listen(code, offset): heard.append(code.co_name)
        sys.monitoring.register_callback(4, sys.monitoring.events.PY_START, listen)
        sys.monitoring.set_events(4, sys.monitoring.events.PY_START)
        after()
        sys.monitoring.set_events(4, 0)
        tell(heard)
        """,
    )
    assert calls(trace, name="before") and not calls(trace, name="after") and "sys.monitoring" in state(trace)


@pytest.mark.skipif(not HAS_MONITORING, reason="sys.monitoring came with 3.12")
def test_with_no_tool_number_left_the_rest_is_recorded(lab):
    lab.run("""
        import sys, forksafe_prof as fp
        for tool in (3, 4): sys.monitoring.use_tool_id(tool, "host")
        with fp.trace("t.json", python="calls"):
            with fp.span("kept"): pass
        assert [sys.monitoring.get_tool(tool) for tool in (3, 4)] == ["host", "host"]
    """)
    trace = lab.trace("t.json")
    assert trace.spans(name="kept") and "both spare places" in state(trace)


def test_afterwards_no_hook_is_left_and_code_is_specialised_again(lab):
    lab.run("""
        import dis, gc, sys, forksafe_prof as fp
        gc.disable()  # the spool must be let go without a collection's help
        def make(): return eval("lambda items: [len(items) + 1 for _ in range(3)] and abs(len(items) + 1)")
        def warmed(function):
            for _ in range(3000): function([])
            return [step.opname for step in dis.get_instructions(function, adaptive=True)]
        expected, function = warmed(make()), make()
        for _ in range(2):
            with fp.trace("t.json", python="calls"):
                assert warmed(function) != expected
        assert warmed(function) == expected
        assert not (mapped := [row for row in open("/proc/self/maps") if "spools" in row]), mapped
        if hasattr(sys, "monitoring"):
            assert not any(map(sys.monitoring.get_tool, range(6)))
    """)


def test_recursion_ends_at_the_same_depth(lab):
    _, trace = compare(
        lab,
        """
        def down(depth):
            try: return down(depth + 1)
            except RecursionError: return depth
        def after(): pass
        tell(down(0)); after()
        """,
    )
    assert tree_of(trace, "after") == "" and len(calls(trace, name="down")) > 990
