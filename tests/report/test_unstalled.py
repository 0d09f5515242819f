import json

from tests.report.made_up import MadeUp, report_of
from tests.report.unstalled import Stalls


def test_a_cut_that_gives_a_caller_and_its_callee_equal_times_does_not_swap_them(tmp_path):
    trace = MadeUp()
    trace.process(1, "job.py")
    for name, length in ("callee", 1000), ("caller", 1200):  # as exported: each when it ends
        trace.slice(1, "python_sample", name, 0, length, file=trace.file, line=1)
    path = trace.save(tmp_path / "t.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"baseTimeNanoseconds": 0}))
    stalls = Stalls()
    stalls._found = [(900_000_000, 1_200_000_000)]
    (finding,) = report_of(stalls.cut_from(path))["findings"]
    assert (finding["function"]["name"], finding["cost_s"]) == ("callee", 0.9)
