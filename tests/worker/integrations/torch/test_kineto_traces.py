"""A trace that torch's own profiler wrote keeps its slices and arrows when copied into either format."""

from forksafe_prof._formats.copying import Copier
from forksafe_prof._formats.reading import open_trace
from tests.formats.test_pftrace import as_perfetto_sees, assert_alike, write_both


def test_kinetos_own_trace_is_read_and_copied(lab, perfetto):
    lab.start("""
        import torch
        weight = torch.ones(4, 4, requires_grad=True)
        with torch.profiler.profile(record_shapes=True, with_stack=True, profile_memory=True) as profile:
            (weight @ weight).sum().backward()
        profile.export_chrome_trace("kineto.json")
    """).finish()
    with open_trace(lab.folder / "kineto.json") as trace:
        write_both(lab.folder, lambda sink: Copier(sink).copy(trace.events()))
    original, copy = (
        as_perfetto_sees(perfetto, lab.folder / "kineto.json"),
        assert_alike(perfetto, lab.folder),
    )
    for table in ("slices", "flows"):
        before, after = (sorted((row["ts"], row["name"]) for row in seen[table]) for seen in (original, copy))
        assert before and after == before
