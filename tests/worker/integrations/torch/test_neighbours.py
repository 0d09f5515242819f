"""`--ops` beside the parts of torch that notice a profiler."""

from tests.worker.integrations.torch.test_operators import QUIET, SETUP, names


def test_the_users_schedule_can_switch_inside_a_compiled_function(lab):
    program = """
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight])

    @torch.compile(backend="eager")
    def train():
        (x * weight).sum().backward()
        theirs.step()
        optimizer.step()

    with profile(schedule=schedule(wait=1, warmup=1, active=1)) as theirs:
        for _ in range(9):
            train()
    fp.step(), fp.step()  # the first only takes over from the optimizer
    x.cos()
    """
    assert "aten::cos" in names(lab.record(SETUP + program, "--ops", env=QUIET))


def test_the_users_profiler_can_run_inside_backward(lab):
    program = """
    def hook(grad):
        with profile():
            pass
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(hook)
    with fp.trace("t.json", ops=True):
        (weight * 2).sum().backward()
    assert not torch.autograd._profiler_enabled()
    with profile() as theirs:
        x.sin()
    tell(sines(theirs))
    """
    assert lab.run(SETUP + program, env=QUIET) == "1\n"


def test_shapes_do_not_fix_the_sizes_that_are_being_compiled(lab):
    program = """
    compiled = torch.compile(lambda rows: rows.sin().sum(), backend="aot_eager", dynamic=True)
    with fp.trace("t.json", record_shapes=True):
        for size in (5, 6, 7):
            rows = torch.ones(size, requires_grad=True)
            torch._dynamo.mark_dynamic(rows, 0)
            compiled(rows).backward()
            fp.step()
    tell(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """
    assert lab.run(SETUP + program) == "1\n"
    assert {"Input Dims": [[7]]} in [event["args"] for event in lab.trace("t.json").find(name="aten::sin")]


def test_operators_are_refused_beside_rpc(lab):
    program = """
    from torch.distributed.rpc import api
    assert api._get_should_profile()
    try:
        api._init_rpc_states(None)  # what init_rpc calls; the real one would open a port
    except AttributeError:
        pass
    fp.step()
    assert not api._get_should_profile()
    """
    (process,) = lab.record(SETUP + program, "--ops").processes.values()
    assert "torch.distributed.rpc" in process["reason"]


def test_steps_on_another_thread_are_counted_and_their_missing_operators_are_named(lab):
    program = """
    import threading
    thread = threading.Thread(target=lambda: (x.sin(), fp.step(), fp.step()))
    thread.start(), thread.join()
    """
    trace = lab.record(SETUP + program, "--ops")
    (process,) = trace.processes.values()
    assert len(trace.steps()) == 3 and "other than the main one" in process["reason"]


def test_children_of_mp_spawn_and_a_fork_server_save_theirs(lab):
    program = """
    from forksafe_prof._worker.integrations.torch.operators import operators
    def work(rank):
        started_ns = operators._started_ns
        wait_for(lambda: operators._started_ns != started_ns)  # by the pending call, under spawn's frames
        x.tan()
    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, start_method="forkserver")
    """
    trace = lab.record(SETUP + program, "--ops")
    process = trace.processes[trace.find(name="aten::tan")[0]["pid"]]
    assert (process["role"], process["collectors"]["ops"]) == ("ForkServerProcess-1", "ok")
