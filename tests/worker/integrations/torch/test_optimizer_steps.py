"""Steps that are counted from optimizers, and what Dynamo sees of us."""

import pytest

COUNTED = """
    import sys, torch, forksafe_prof as fp
    from forksafe_prof._native import core
    fp.start()  # after torch

    class Subclass(torch.optim.Adam):
        def step(self):
            return super().step()

    def new(kind=torch.optim.Adam):
        weight = torch.ones(2, requires_grad=True)
        weight.grad = torch.ones(2)
        return kind([weight])

    def count(name, iteration):
        iteration()
        before = core.steps_done()
        for _ in range(5):
            iteration()
        tell(name, core.steps_done() - before)

    first, second, subclass, compiled = new(), new(), new(Subclass), new()
    count("one", first.step)
    count("two", lambda: (first.step(), second.step()))
    count("subclass", subclass.step)
    count("compiled", torch.compile(lambda: compiled.step(), backend="eager"))
    del first, second, subclass, compiled
    count("new each time", lambda: new().step())
    last = new()
    count("explicit", lambda: (last.step(), last.step(), fp.step()))
"""


def test_an_iteration_counts_once_however_its_optimizers_are_arranged(lab):
    counts = dict(line.rsplit(" ", 1) for line in lab.start(COUNTED).finish().stdout.splitlines())
    assert counts == dict.fromkeys(["one", "two", "subclass", "compiled", "new each time", "explicit"], "5")


COMPILED = """
    import contextlib, sys, torch
    from torch._dynamo.utils import counters
    from torch.utils.data import DataLoader
    import forksafe_prof as fp
    from forksafe_prof import counter, instant, span
    if sys.argv[1] == "without":
        span = lambda *args, **kwargs: contextlib.nullcontext()
        counter = instant = lambda *args: None

    def double(x):
        return x * 2
    if sys.argv[1] != "without":
        double = span("decorated")(double)

    @torch.compile(backend="eager", fullgraph=True)
    def whole(x):
        with span("inside", size=x.shape[0]):
            instant("mark")
            counter("value", 1)
            return double(x).sin()

    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])

    @torch.compile(backend="eager")
    def train(batches):
        with span("broken by the loader and the optimizer"):
            whole(next(batches) * weight).sum().backward()
            optimizer.step()

    batches = iter(DataLoader([1.0] * 100))
    for round in range(3):
        with fp.trace("t.json", ops=True) if round == 1 else contextlib.nullcontext():
            for _ in range(4):
                train(batches)
        if round == 0:
            frames = counters["frames"]["total"]
    tell(weight.item(), counters["frames"]["total"] - frames, dict(counters["stats"]))
    tell(sum(counters["graph_break"].values()))
"""


@pytest.mark.parametrize("armed", ["1", "0"])
def test_dynamo_compiles_and_breaks_exactly_as_it_does_without_us(lab, armed):
    expected = lab.start(COMPILED, "without", env={"FSPROF": "0"}).finish().stdout
    assert lab.start(COMPILED, "with", env={"FSPROF": armed}).finish().stdout == expected
    if armed == "1":
        assert len(lab.trace("t.json").spans(name="wait for batch")) == 4
