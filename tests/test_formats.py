"""Files of every released format version open whole. The samples are never regenerated."""

import shutil

import pytest

from forksafe_prof._config_file import ConfigFile
from tests.support import ROOT, Trace

SAMPLES = ROOT / "tests/samples"


@pytest.mark.parametrize(
    ("sample", "categories"),
    [
        ("v1", {"user_annotation", "python_sample", "cpu_instant_event", "counter", "gc", "fork", "fsprof"}),
        ("v1-calls", {"python_function"}),
        ("v1-gpu", {"kernel", "gpu_memcpy", "gpu_memset", "cuda_driver", "cuda_runtime", "ac2g"}),
        ("v1-torch", {"cpu_op", "handoff", "batch"}),
    ],
)
def test_a_stored_spool_gives_all_that_its_stored_trace_held(lab, sample, categories):
    shutil.copytree(SAMPLES / f"spool-{sample}", lab.folder / "spool")
    lab.fsprof("recover", "spool", "-o", "t.json")
    now, then = lab.trace("t.json"), Trace(SAMPLES / f"trace-{sample}.json")
    assert {event.get("cat") for event in then.events} >= categories
    for event in now.samples():
        del event["args"]["cpu_start_us"], event["args"]["cpu_us"]  # the stored traces are older than these
    assert [event for event in then.events if event not in now.events] == []
    for pid, process in then.processes.items():
        assert process.items() <= now.processes[pid].items()


def test_a_spool_from_a_later_version_is_refused_and_kept(lab):
    spool = shutil.copytree(SAMPLES / "spool-v1", lab.folder / "spool")
    with open(spool / "control", "r+b") as control:
        control.seek(8)
        control.write(b"\x63")
    assert "spool format 99" in lab.fsprof("recover", spool, code=1).stderr
    assert len(list(spool.iterdir())) == len(list((SAMPLES / "spool-v1").iterdir()))


def test_a_version_1_config_file(monkeypatch):
    monkeypatch.setenv("FSPROF_CONFIG", str(SAMPLES / "config-v1.toml"))
    expected = {"python": "sample", "rate": 200, "max_size": 500_000_000, "fork_deadline": 0.25}
    assert expected.items() <= ConfigFile().settings.as_data().items()
