"""Each DataLoader has a name of its own, in its waits and in its workers' roles."""

from itertools import groupby

import pytest

from tests.report.made_up import report_of


def loaders_in(trace):
    waits = sorted(trace.spans(name="wait for batch"), key=lambda span: span["ts"])
    return [name for name, _ in groupby(span["args"]["loader"] for span in waits)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_of_a_later_loader_have_its_name_in_every_epoch(lab, method):
    trace = lab.record(f"""
        import multiprocessing
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            settings = dict(multiprocessing.current_process()._config)
            train = DataLoader(range(2), num_workers=1, multiprocessing_context="fork")
            held_out = DataLoader(range(2), num_workers=1, multiprocessing_context="{method}")
            for loader in train, held_out, train, held_out:
                list(loader)
            assert multiprocessing.current_process()._config == settings
    """)
    assert loaders_in(trace) == ["range", "2nd range"] * 2
    roles = [role for role in trace.roles() if role.startswith("loader")]
    assert roles == ["loader 0", "loader 0 (2nd range)"]


def test_a_loader_that_is_made_anew_keeps_its_name_and_none_of_its_code_is_run(lab):
    trace = lab.record("""
        import gc, weakref
        from torch.utils.data import DataLoader, SubsetRandomSampler
        class Items:
            def __getitem__(self, index): return index
            def __getattr__(self, name):
                assert name == "__getitems__", name
                raise AttributeError(name)
        def run(loader):
            for batch in loader: pass
        shared, kept, halves = Items(), [], ([0], [1])
        for epoch in range(2):
            for indices in halves:  # as accelerate does, this keeps each loader that it has made
                kept.append(DataLoader(shared, sampler=SubsetRandomSampler(indices)))
                run(kept[-1])
            run(DataLoader(Items(), sampler=[0]))
            run(DataLoader(Items(), sampler=[0]))
        last = weakref.ref(kept.pop())
        assert last() is None
    """)
    assert loaders_in(trace) == ["Items", "2nd Items", "3rd Items", "4th Items"] * 2


def test_a_real_loop_with_a_closure_and_a_validation(lab):
    """Its phases are made of sleeps, so that a busy machine does not change which is the longest."""
    trace = lab.record("""
        import time, torch
        from torch.utils.data import DataLoader
        def nap(count):
            for _ in range(count): time.sleep(0.01)
        class Net(torch.nn.Linear):
            def forward(self, x):
                nap(4 * self.training)
                return super().forward(x)
        class Held(list):
            def __getitem__(self, index): return nap(10) or torch.ones(4)
        def validate():
            for batch in DataLoader(Held(range(10))): model.eval()(batch)
        def closure():
            model.train()(batch).sum().backward()
        torch.set_num_threads(1)
        model = Net(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for index, batch in enumerate(DataLoader(torch.ones(21, 4))):
            optimizer.step(closure)
            if index % 10 == 9: validate()
    """)
    report = report_of(trace.path)
    assert [part["name"] for part in report["roles"][0]["steps"]["split"][:2]] == ["evaluation", "forward"]
    (finding,) = (finding for finding in report["findings"] if finding["kind"] == "input-starvation")
    assert "from the DataLoader of Held, in evaluation, in validate (" in finding["title"]
