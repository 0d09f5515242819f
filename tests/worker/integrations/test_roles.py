"""The role of a process that several integrations could name. Neither Ray nor torch need be installed."""

import pytest

PROGRAM = """
    import multiprocessing, os, sys, types, forksafe_prof as fp

    class Trainer: ...
    ray = sys.modules["ray._private.worker"] = types.ModuleType("ray._private.worker")
    ray.global_worker = types.SimpleNamespace(actors={"id": Trainer()})

    def role():
        tell(fp.status()["role"])

    def forked(function):
        if not (pid := os.fork()):
            function()
            os._exit(0)
        os.waitpid(pid, 0)

    def in_process(function):
        process = multiprocessing.get_context("fork").Process(target=function, name="feeder")
        process.start()
        process.join()

    def arm_again():
        fp.stop(), fp.start(), role()

    fp.start()
"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("role()", "actor Trainer"),
        ("forked(role)", "forked child"),
        ("forked(arm_again)", "actor Trainer"),
        ("in_process(role)", "feeder"),
        ("in_process(lambda: forked(role))", "forked child"),
        ("in_process(lambda: forked(arm_again))", "feeder"),
    ],
)
def test_a_forked_child_does_not_take_its_parents_name(lab, code, expected):
    assert lab.run(f"{PROGRAM}    {code}") == f"{expected}\n"


def test_a_rank_is_named_as_one_even_in_an_actor_and_claims_the_rank_until_it_stops(lab):
    claim = 'tell("FSPROF_RANK" in os.environ)'
    code = f"role(); in_process(role); {claim}; fp.stop(); {claim}"
    output = lab.run(f"{PROGRAM}    {code}", env={"RANK": 1, "WORLD_SIZE": 2})
    assert output.splitlines() == ["rank 1", "feeder", "True", "False"]


def test_a_child_does_not_take_its_parents_group_when_torch_is_noticed_only_after_the_fork(lab):
    code = """
    from importlib.machinery import ModuleSpec
    group = types.SimpleNamespace(rank=lambda: 1, size=lambda: 2, name=lambda: "gloo")
    def import_torch():
        for name in ("torch", "torch.distributed.distributed_c10d"):
            module = sys.modules[name] = types.ModuleType(name)
            module.__spec__ = ModuleSpec(name, None)
        module._world, module._update_default_pg = types.SimpleNamespace(default_pg=group), lambda pg: None
    def traced():
        with fp.trace("t.json"):
            role()
    import_torch(), in_process(traced)
    """
    assert lab.run(PROGRAM + code).splitlines() == ["feeder"]
