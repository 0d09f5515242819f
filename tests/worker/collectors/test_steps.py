"""`fsprof trace --steps`, with no PyTorch."""

import json

from tests.cli.test_main_job import await_everyone
from tests.programs import AWAIT_WORK, Puppet
from tests.support import complaints, wait_for, within
from tests.windows import await_reading
from tests.worker.collectors.sampled import AWAIT_OWN_SAMPLE

LOOP = """
    import os, signal, sys, time, forksafe_prof.auto, forksafe_prof as fp
    if os.fork() == 0:
        fp.set_role("helper")
        signal.pause()
    fp.step()
    tell()
    for number in range(1, 10**9):
        with fp.span("body", number=number):
            time.sleep(float(sys.argv[1]))
        fp.step()
"""
# Each of its steps lasts until its helper, which has no steps, has been sampled.
HELPED_LOOP = """
    import os, sys, time, forksafe_prof.auto, forksafe_prof as fp
    asked, answered = os.pipe(), os.pipe()
    if (helper := os.fork()) == 0:
        while os.read(asked[0], 1):
            await_own_sample()
            os.write(answered[1], b".")
    fp.step()
    tell(helper)
    hear()
    for number in range(1, 10**9):
        with fp.span("body", number=number):
            os.write(asked[1], b"."), os.read(answered[0], 1)
            time.sleep(float(sys.argv[1]))
        fp.step()
"""


def test_each_stepping_process_gives_exactly_that_many_whole_steps(lab):
    fast, slow = (lab.start(AWAIT_OWN_SAMPLE + HELPED_LOOP, pause_s) for pause_s in (0, 0.1))
    helpers = [int(job.hear()) for job in (fast, slow)]
    command = lab.start_fsprof("trace", "--steps", "5", "-o", "t.json")
    await_everyone(lab)
    fast.tell(), slow.tell()
    command.finish()
    trace = lab.trace("t.json")
    for job in (fast, slow):
        steps = trace.steps(pid=job.pid)
        first = int(steps[0]["name"].partition("#")[2])
        assert [(step["name"], step["args"]) for step in steps] == [
            (f"ProfilerStep#{first + n}", {}) for n in range(5)
        ]
        for number, step in enumerate(steps, first):
            bodies = [body for body in trace.spans(name="body", pid=job.pid) if within(step, body)]
            assert [body["args"] for body in bodies] == [{"number": number}]
    assert [(p["outcome"], complaints(p)) for p in trace.processes.values()] == [("traced", [])] * 4
    stretch = {"ts": trace.steps()[0]["ts"] - 1000, "dur": trace.data["fsprof"]["duration_us"] + 1000}
    assert all(within(stretch, event) for event in trace.find(ph="X"))
    assert {sample["pid"] for sample in trace.samples(name="<module>")} == {fast.pid, slow.pid, *helpers}


def test_a_stepping_process_whose_python_follows_late_is_waited_for(lab):
    prompt, late = Puppet(lab), Puppet(lab)
    prompt("fp.step()"), late("fp.step(), fp._worker.lifecycle._lock._owner.update({None: 0})")
    command = lab.start_fsprof("trace", "--steps", "2", "--timeout", "10m", "-o", "t.json")
    take_steps = "recording(), [fp.step() for _ in range(3)]"
    prompt(take_steps)
    for _ in range(2):  # the command looks at the steps before each reading of a process
        await_reading(lab, late.pid)
    late("fp._worker.lifecycle._lock._owner.clear()"), late(take_steps)
    command.finish()
    assert [len(lab.trace("t.json").steps(pid=each.pid)) for each in (prompt, late)] == [2, 2]


def test_with_no_step_it_ends_at_the_timeout_with_what_it_has_and_says_so(lab):
    lab.wait_long_for_work()
    puppet = Puppet(lab)
    puppet("(waiting := fp.span('waiting')).__enter__() and 0")
    result = json.loads(
        lab.fsprof("trace", "--steps", "3", "--timeout", "100ms", "--json", "-o", "t.json").stdout
    )
    assert "no step came" in result["notes"][0]
    assert lab.trace("t.json").spans(pid=puppet.pid, name="waiting")


def test_a_process_that_ends_before_its_last_step_is_named(lab):
    puppet = Puppet(lab)
    command = lab.start_fsprof("trace", "--steps", "3", "--timeout", "10m", "-o", "t.json")
    puppet("wait_for(lambda: 'gc' in fp.status()['collectors']), fp.set_role('r'), fp.step(), fp.step()")
    puppet.finish()
    assert "only 1 of 3 steps" in command.finish().stdout
    assert [step["args"] for step in lab.trace("t.json").steps()] == [{}, {"fsprof.unfinished": True}]


def test_a_duration_and_steps_are_not_both_taken(lab):
    assert "not both" in lab.fsprof("trace", "-d", "1", "--steps", "1", code=2).stderr


def test_a_child_that_is_not_python_shows_with_its_lifetime(lab):
    """The command looks for such children after each reading that it takes of their parent."""
    trace = lab.record("""
        import glob, os, subprocess, forksafe_prof as fp
        def readings():
            return sum(map(os.path.getsize, glob.glob(os.environ["FSPROF_DIR"] + "/spools/*/*.res")))
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        with fp.span("s"), subprocess.Popen(["cat", "-"], **pipes) as cat:
            cat.stdin.write(b"."), cat.stdout.read(1)  # Popen returns before the exec is over
            for _ in range(2):
                before = readings()
                wait_for(lambda: readings() > before)
    """)
    (program,), (event,), (span,) = trace.data["fsprof"]["programs"], trace.find(cat="process"), trace.spans()
    assert (program["command"], program["ppid"]) == ("cat -", span["pid"])
    assert (event["name"], event["pid"]) == ("cat", program["pid"])
    tick_us = 20_000  # the kernel rounds a process's start down
    assert event["dur"] > 0
    assert within(span | {"ts": span["ts"] - tick_us, "dur": span["dur"] + tick_us}, event)


def test_a_torch_that_lacks_what_we_use_loses_features_and_never_the_job(lab):
    (lab.folder / "torch/optim").mkdir(parents=True)
    for name in ("__init__", "optim/__init__", "optim/optimizer"):
        (lab.folder / f"torch/{name}.py").touch()
    trace = lab.record(
        "import torch.optim.optimizer, forksafe_prof as fp; fp.instant('ran')",
        "--ops",
        env={"PYTHONPATH": lab.folder},
    )
    (process,) = trace.processes.values()
    assert "does not support optimizer steps" in process["collectors"]["torch"]
    assert "lacks the profiler" in process["collectors"]["ops"]
    assert trace.find(name="ran")


def test_a_lazily_loaded_torch_stays_unloaded(lab):
    (lab.folder / "torch.py").write_text("print('loaded')")
    program = f"""{AWAIT_WORK}
        import importlib.util, sys, forksafe_prof as fp
        spec = importlib.util.find_spec("torch")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules["torch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["torch"])
        fp.start()
        await_work(1)
    """
    assert lab.run(program) == ""


def test_ops_with_no_torch_says_so(lab):
    said = lab.fsprof("run", "--ops", lab.python, "-c", "").stderr
    assert "no process recorded operators: torch is not imported" in said


def test_a_torch_that_comes_onto_the_path_after_arming_is_noticed(lab):
    (lab.folder / "vendored").mkdir()
    (lab.folder / "vendored/torch.py").touch()
    puppet = Puppet(lab)
    puppet("_sys.path.insert(0, 'vendored'), __import__('torch') and 0")
    assert "does not support" in wait_for(puppet.problems)["torch"]
