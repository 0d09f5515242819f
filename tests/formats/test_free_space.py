"""An export on a small disk leaves room for a job that is still running, and never loses the recording."""

import subprocess

import pytest

from tests.control.dynolog.peers import unshared

# Each program has a 16 MB disk at ./disk, and a job that records about 12 MB.
PRELUDE = """
    import os, subprocess, sys
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", "disk"], check=True)
    RECORD = '''
    import os, forksafe_prof as fp
    def record():
        for _ in range(200):
            with fp.span("work", text=os.urandom(30_000).hex()):
                pass
    '''
    def fsprof(*args):
        return subprocess.run([sys.executable, "-m", "forksafe_prof", *args], capture_output=True, text=True)
    RUN = "run", "-o", "disk/t.json", "--", sys.executable, "-c", RECORD + "record()"
"""


@pytest.fixture
def on_small_disk(lab):
    (lab.folder / "disk").mkdir()
    prefix = unshared("--mount")
    if subprocess.run([*prefix, "mount", "-t", "tmpfs", "none", lab.folder / "disk"]).returncode:
        pytest.skip("cannot mount a small file system here")
    return lambda code: lab.spawn(*prefix, lab.python, lab.script(PRELUDE + code)).finish()


@pytest.mark.parametrize("name", ["t.json", "t.pftrace"])
def test_the_export_stops_short_of_the_space_that_a_running_job_needs(lab, on_small_disk, name):
    done = on_small_disk(f"""
    from forksafe_prof._formats import writing
    writing._SORT_BYTES = 500_000  # so that the file for sorting counts too
    exec(RECORD)
    with fp.trace("disk/{name}", python="off"):
        record()
    with open("disk/checkpoint", "wb") as file:
        file.write(bytes(5_000_000))
    tell(*os.listdir("disk"))
    """)
    assert "the last 6 MB are left for the job. The recording is kept" in done.stderr
    assert done.stdout == "checkpoint\n"
    lab.fsprof("recover", "-o", "t.json")
    assert len(lab.trace("t.json").spans(name="work")) == 200


def test_once_the_job_has_ended_a_trace_may_use_it_all_and_a_full_disk_loses_nothing(on_small_disk):
    on_small_disk("""
    with open("disk/filler", "wb") as file:
        file.write(bytes(10_000_000))
    said = fsprof(*RUN).stderr
    assert "No space left on device. The recording is kept" in said, said
    assert os.listdir("disk") == ["filler"]
    os.unlink("disk/filler")
    assert fsprof("recover").returncode == 0 and os.path.getsize("disk/t.json") > 12_000_000
    os.unlink("disk/t.json")
    assert "Wrote" in fsprof(*RUN).stderr
    """)
