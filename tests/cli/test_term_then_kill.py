"""A scheduler's TERM, and its KILL some seconds later, leave a whole trace."""

import contextlib
import os
import signal

import pytest

from forksafe_prof._cli.running.term import TermWatch
from forksafe_prof._spool.observed import Observed
from tests.cli.runs import Run, state
from tests.programs import Puppet, capture
from tests.support import wait_for
from tests.thinning.samplers import Job, Trace
from tests.thinning.test_folding import add_pool

STUBBORN = """
    import os, signal, forksafe_prof as fp
    signal.signal(signal.SIGTERM, lambda *args: None)
    fp.instant("before")
    with fp.span("saving"):
        tell(os.getpid(), os.getppid())
        hear()
    fp.instant("after")
"""
TARGETS = {
    "the front": lambda run: [run.front],
    "its group": lambda run: [-run.front],
    "every process": Run.everyone,
}


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.mark.parametrize("target", TARGETS)
def test_a_command_that_outlives_a_term_has_a_trace_before_the_kill(lab, target):
    run = Run(lab, STUBBORN)
    send(TARGETS[target](run), signal.SIGTERM)
    wait_for(lambda: "the trace until now is in" in run.running.stderr)
    send(TARGETS[target](run), signal.SIGKILL)
    run.running.finish(-signal.SIGKILL)
    trace = lab.trace("t.json")
    assert trace.find(name="before") and trace.spans(name="saving")[0]["args"] == {"fsprof.unfinished": True}
    assert "written after a TERM" in trace.data["fsprof"]["hosts"][0]["reason"]
    wait_for(lambda: state(run.command) is None)
    lab.fsprof("recover")
    assert "the process that began it had ended" in lab.trace("t.json").data["fsprof"]["hosts"][0]["reason"]


def test_a_command_that_runs_on_after_a_term_gets_its_whole_trace_in_the_end(lab):
    run = Run(lab, STUBBORN)
    send([run.front], signal.SIGTERM)
    wait_for(lambda: "the trace until now is in" in run.running.stderr)
    run.running.tell()
    run.running.finish()
    trace = lab.trace("t.json")
    assert trace.find(name="after") and trace.spans(name="saving")[0]["args"] == {}
    assert trace.data["fsprof"]["hosts"][0]["reason"] == "" and lab.spools() == []


def test_a_term_during_the_export_of_fsprof_trace_does_not_end_it(lab):
    lab.at_start_up(
        "if 'trace' in sys.orig_argv:\n"
        "    from forksafe_prof._spool import owner\n"
        "    owner.wait_for_saves = lambda capture, is_hurried: is_hurried and os.kill(os.getpid(), 15)\n"
    )
    puppet = Puppet(lab)
    command = capture(lab)
    puppet("recording(), mark('s')")
    command.process.terminate()
    command.finish()
    assert lab.trace("out.json").spans(name="s")


def test_a_trace_after_a_term_does_not_miss_what_thinning_replaced_nor_keep_a_folded_workers_file(tmp_path):
    job, term = Job(tmp_path, max_bytes=300_000), TermWatch()
    add_pool(job, 30)
    for until_ms, files in ((3300, 5), (16_000, 3)):
        job.run_until(until_ms)
        term.write_trace(job.capture, Observed(), f"{tmp_path}/t.json", per_process=True)
        assert len(paths := list(tmp_path.glob("t_*.json"))) == files
    assert "missing" not in Trace(paths[0]).data["fsprof"]["hosts"][0]["reason"]
