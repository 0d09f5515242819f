"""The C calls one way. The evidence is each file's symbols, so a call through a macro counts too."""

import graphlib
import subprocess
import sysconfig

import pytest

from tests.support import ROOT

NATIVE = ROOT / "src/forksafe_prof/_native"
# A folder calls only those before it. native.h and docs/design.md have the same order.
FOLDERS = ["cpython", "runtime", "record", "sample", "monitor", "calls", "cupti", "encode"]
SOURCES = sorted(path.relative_to(NATIVE) for path in NATIVE.glob("*/*.c"))


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """For each file, the files whose functions or variables it uses."""
    built = tmp_path_factory.mktemp("objects") / "file.o"
    includes = [f"-I{built.parent}", f"-I{sysconfig.get_path('include')}", f"-I{NATIVE}"]
    # Most of the time would go to reading Python.h again for each file.
    subprocess.run(["gcc", *includes, NATIVE / "native.h", "-o", built.parent / "native.h.gch"], check=True)
    defined_in, needs = {}, {}
    for source in SOURCES:
        subprocess.run(["gcc", "-c", *includes, NATIVE / source, "-o", built], check=True, timeout=100)
        listing = subprocess.check_output(["nm", "--extern-only", "--portability", built], text=True)
        symbols = [line.split()[:2] for line in listing.splitlines()]
        defined_in |= {name: source for name, kind in symbols if kind != "U"}
        needs[source] = [name for name, kind in symbols if kind == "U"]
    return {source: {defined_in[name] for name in needs[source] if name in defined_in} for source in SOURCES}


@pytest.mark.timeout(0)  # it compiles every file, and each has its own limit
def test_a_folder_calls_only_those_before_it_and_no_files_call_each_other_in_a_cycle(calls):
    between_folders = {
        (FOLDERS.index(caller.parts[0]), FOLDERS.index(called.parts[0]), caller.name, called.name)
        for caller in SOURCES
        for called in calls[caller]
    }
    assert between_folders
    assert {call for call in between_folders if call[0] < call[1]} == set()
    graphlib.TopologicalSorter(calls).prepare()  # raises with the cycle


def test_each_folder_has_a_header_and_only_one_reads_cpythons_internal_ones():
    assert {path.stem for path in NATIVE.glob("*/*.h") if path.stem == path.parent.name} == set(FOLDERS)
    assert {path.parent.name for path in NATIVE.rglob("*.[ch]") if "Py_BUILD_CORE" in path.read_text()} == {
        "cpython"
    }
