"""Findings for real PyTorch jobs, from our traces and from torch.profiler's."""

from tests.report.unstalled import Stalls, findings
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


def test_the_slow_transform_is_named(lab):
    with Stalls() as stalls:
        lab.fsprof("run", "-o", "t.json", lab.python, EXAMPLES / "slow_loader.py", "--seconds", "1")
    first = findings(lab, stalls.cut_from(lab.folder / "t.json"))[0]
    assert first["kind"] == "input-starvation" and "in slow_denoise (slow_loader.py:" in first["title"]


def test_a_loader_that_keeps_up_is_no_finding_and_torch_profilers_own_trace_is_read(lab):
    program = lab.script("""
        import time, torch, forksafe_prof
        from torch.utils.data import DataLoader
        class Images:
            delay_s = 0
            def __len__(self): return 12
            def __getitem__(self, index): return decode(self.delay_s)
        def decode(delay_s):
            time.sleep(delay_s)
            return torch.ones(4)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def train(loader, pause_s, after_step):
            for batch in loader:
                model(batch).sum().backward()
                time.sleep(pause_s)
                optimizer.step()
                after_step()
        with forksafe_prof.trace("healthy.json"):
            train(DataLoader(Images(), num_workers=1), 0.2, lambda: None)
        Images.delay_s = 0.1
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=20)
        with torch.profiler.profile(with_stack=True, schedule=schedule) as profile:
            train(DataLoader(Images()), 0, profile.step)
        profile.export_chrome_trace("kineto.json")
    """)
    with Stalls() as stalls:
        lab.spawn(lab.python, program).finish()
    assert findings(lab, stalls.cut_from(lab.folder / "healthy.json")) == []
    (first,) = findings(lab, stalls.cut_from(lab.folder / "kineto.json"))
    assert first["function"]["name"] == "decode" and "num_workers" in first["advice"]


def test_the_late_rank_and_its_function_are_named(lab, two_ranks):
    with Stalls() as stalls:
        two_ranks(EXAMPLES / "ddp_straggler.py", "--seconds", "3", fsprof=["run", "-o", "t.json"])
    first = findings(lab, stalls.cut_from(lab.folder / "t.json"))[0]
    assert first["title"].startswith("rank 1 is late") and first["function"]["name"] == "read_shard"
