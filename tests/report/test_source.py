"""The text of a line is shown only from Python source that still holds what ran."""

import codecs
import hashlib
import json
import os

import pytest

from tests.report.made_up import report_of
from tests.report.sampled import Sampled
from tests.support import Trace

PROGRAM = b"def main():\n    return 'the line'\n"


def trace_of(path, line=2, **options):
    return Sampled(path).add(f"main:{line}", 10, 10).save(path.parent / "t.json", **options)


def source_in(*traces):
    (row,) = report_of(*traces)["roles"][0]["by_line"]
    return row["source"]


@pytest.fixture
def program(tmp_path):
    (tmp_path / "job.py").write_bytes(PROGRAM)
    return tmp_path / "job.py"


@pytest.mark.parametrize(
    "content",
    [
        "# one\n# two\nx = 'é'\n".encode(),
        codecs.BOM_UTF8 + "# one\r\n# two\r\nx = 'é'".encode(),
        "# one\r# two\rx = 'é'\r".encode(),
        "#!/usr/bin/python\n# -*- coding: latin-1 -*-\nx = 'é'\n".encode("latin-1"),
        "\f\n# \v \x1c \x85 \u2028\nx = 'é'\n".encode(),
    ],
)
def test_files_as_people_save_them_give_the_line_that_python_means(program, content):
    program.write_bytes(content)
    assert {line for *_, line in compile(content, "", "exec").co_lines()} - {0} == {3}
    assert source_in(trace_of(program, 3)) == "x = 'é'"


@pytest.mark.parametrize("content", [b"\n\xff\n", b"# coding: nonsense\nx\n", b"# coding: hex\nx\n", b""])
def test_a_file_that_python_could_not_read_or_that_lacks_the_line_shows_nothing(program, content):
    program.write_bytes(content)
    assert source_in(trace_of(program)) is None


def test_an_edit_after_the_capture_hides_the_source_until_it_is_undone(program):
    trace = trace_of(program)
    program.write_bytes(b"# a new first line\n" + PROGRAM)
    assert source_in(trace) is None
    program.write_bytes(PROGRAM)
    assert source_in(trace) == "return 'the line'"
    program.unlink()
    assert source_in(trace) is None


def test_an_edit_while_the_program_ran_hides_it_even_if_the_files_date_was_set_back(program):
    os.utime(program, (1, 1))
    changed_ns = program.stat().st_ctime_ns
    assert source_in(trace_of(program, started_ns=changed_ns + 1))
    assert source_in(trace_of(program, started_ns=changed_ns - 1)) is None
    assert source_in(trace_of(program, started_ns=0)) is None


def test_a_link_that_was_switched_while_the_program_ran_hides_it(program, tmp_path):
    link = tmp_path / "current"
    link.symlink_to(tmp_path)
    while link.lstat().st_ctime_ns <= program.stat().st_ctime_ns:  # the file system's clock is coarse
        os.utime(link, follow_symlinks=False)
    assert source_in(trace_of(link / "job.py", started_ns=link.lstat().st_ctime_ns + 1))
    assert source_in(trace_of(link / "job.py", started_ns=link.lstat().st_ctime_ns)) is None


def test_a_folder_that_was_moved_into_place_while_the_program_ran_hides_it(tmp_path):
    (release := tmp_path / "release").mkdir()
    (release / "job.py").write_bytes(PROGRAM)
    started_ns = (release / "job.py").stat().st_ctime_ns + 1
    while release.stat().st_ctime_ns < started_ns:  # the file system's clock is coarse
        release = release.rename(tmp_path / release.name.swapcase())
    trace = Sampled(release / "job.py").add("main:2", 10, 10).save(tmp_path / "t.json", started_ns=started_ns)
    assert source_in(trace) is None


def test_processes_that_ran_different_versions_of_a_file_show_neither(program, tmp_path):
    earlier = trace_of(program).rename(tmp_path / "earlier.json")
    program.write_bytes(PROGRAM.replace(b"the line", b"another"))
    later = trace_of(program)
    assert source_in(later) == "return 'another'"
    assert source_in(earlier, later) is None and source_in(later, earlier) is None


def test_a_trace_that_names_any_other_file_gets_nothing_from_it_even_with_its_hash(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_bytes(PROGRAM)
    (tmp_path / "relative.py").write_bytes(PROGRAM)
    (tmp_path / "link.py").symlink_to("notes.txt")
    (tmp_path / "loop.py").symlink_to("loop.py")
    (tmp_path / "folder.py").mkdir()
    os.mkfifo(tmp_path / "fifo.py")
    (tmp_path / "to_fifo.py").symlink_to("fifo.py")
    huge = PROGRAM + b"\n" * 5_000_000
    (tmp_path / "huge.py").write_bytes(huge)
    monkeypatch.chdir(tmp_path)

    def shown(file, content=PROGRAM):
        data = Trace(Sampled(file).add("main:2", 10, 10).save(tmp_path / "t.json")).data
        events = [event for event in data["traceEvents"] if event["name"] != "source_file"]
        args = {"file": str(file), "sha256": hashlib.sha256(content).hexdigest()}
        data["traceEvents"] = [*events, {"ph": "M", "name": "source_file", "pid": 7, "args": args}]
        (tmp_path / "t.json").write_text(json.dumps(data))
        return source_in(tmp_path / "t.json")

    assert shown(tmp_path / "relative.py") and not shown(tmp_path / "relative.py", b"a guess")
    for name in ("notes.txt", "link.py", "loop.py", "folder.py", "fifo.py", "to_fifo.py", "nul\0.py"):
        assert shown(f"{tmp_path}/{name}") is None, name
    assert shown("relative.py") is None and shown(tmp_path / "huge.py", huge) is None


def test_the_trace_holds_no_source_and_a_merge_keeps_the_hashes(lab):
    (lab.folder / "job.py").write_bytes(PROGRAM)
    assert b"the line" not in trace_of(lab.folder / "job.py").read_bytes()
    lab.fsprof("merge", "t.json", "-o", "merged.pftrace")
    assert source_in(lab.folder / "merged.pftrace") == "return 'the line'"


def test_source_stays_text_and_no_source_leaves_it_out_everywhere(lab):
    (lab.folder / "job.py").write_text("def main():\n    token = '\x1b[2J[bold]</script>'" + " + 1" * 500)
    trace_of(lab.folder / "job.py")
    shown = lab.fsprof("report", "t.json", "--html", "t.html").stdout
    assert r"main (job.py:2): token = '\x1b[2J[bold]</script>' + 1" in shown and len(shown) < 1000
    page = (lab.folder / "t.html").read_text()
    assert "token = " in page and page.count("</script>") == 3
    for flags in (["--json"], []):
        shown = lab.fsprof("report", "t.json", "--html", "t.html", "--no-source", *flags).stdout
        assert "job.py" in shown and "token = " not in shown + (lab.folder / "t.html").read_text()
