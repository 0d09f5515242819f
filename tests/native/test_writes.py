"""Only cpython/writes.c changes CPython's private state. The compiler is the judge: with a copy of the
headers in which CPython's types are const, each write is an error. A write through a cast would escape."""

import re
import shutil
import subprocess
import sysconfig

from tests.support import ROOT

NATIVE = ROOT / "src/forksafe_prof/_native"
WRITES = NATIVE / "cpython/writes.c"
TYPES = "PyThreadState|PyInterpreterState|PyFrameObject|_PyRuntimeState|PyCFunctionObject|_PyInterpreterFrame"
STRUCTS = "gc_generation|_gil_runtime_state|_stoptheworld_state|_ceval_state|_pending_calls"
# Private names that change nothing, or that Python's documentation gives.
HARMLESS = (
    r"_Py(Runtime|RuntimeState|InterpreterFrame|CFrame|CStackRef|ThreadStateImpl|Frame_\w+|Bytes_Resize)"
)
HARMLESS += r"|_PyThreadState_UncheckedGet|_Py_(IsFinalizing|ALIGN_UP|THREAD_ATTACHED)"


def make_const(text):
    text = re.sub(rf"^typedef (struct \w+ ({TYPES});)", r"typedef const \1", text, flags=re.MULTILINE)
    return re.sub(rf"^}} ({TYPES});", r"} const \1;", text, flags=re.MULTILINE)


def test_no_other_file_writes_to_cpythons_structs(tmp_path):
    headers = shutil.copytree(sysconfig.get_path("include"), tmp_path / "include")
    for header in headers.rglob("*.h"):
        header.write_text(make_const(header.read_text()))
    native = shutil.copytree(NATIVE, tmp_path / "native", ignore=shutil.ignore_patterns("*.so"))
    for source in native.rglob("*.[ch]"):
        source.write_text(re.sub(rf"(?<!const )struct ({STRUCTS})\b", r"const \g<0>", source.read_text()))
    suspects = [path for path in native.rglob("*.c") if re.search(rf"{TYPES}|private\.h", path.read_text())]
    command = ["gcc", "-fsyntax-only", "-ftrack-macro-expansion=0", f"-I{headers}", f"-I{native}", *suspects]
    messages = subprocess.run(command, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"}).stderr
    write = r"read-only|of '(?:__atomic|pthread)_\w+' discards 'const'|operand type 'const"
    writers = re.findall(
        rf"^{re.escape(str(native))}/([\w/.]+):\d+:\d+: .*(?:{write})", messages, re.MULTILINE
    )
    assert set(writers) == {"cpython/writes.c"}


def test_no_other_file_calls_a_private_function():
    used = {
        (path.name, name)
        for path in NATIVE.rglob("*.[ch]")
        if path != WRITES and not path.name.startswith("reader")  # which only copies
        for name in re.findall(r"\b_Py\w+|\bob_mutex\b", path.read_text())
        if not re.fullmatch(HARMLESS, name)
    }
    assert used == set()
