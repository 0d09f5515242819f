"""The public names, the order of imports, and what a worker loads."""

import ast

import forksafe_prof
from tests.support import ROOT

PACKAGE = ROOT / "src/forksafe_prof"
# A part imports only from rows above its own. Whatever is not listed is a small shared module.
ROWS = [
    {"_native"},
    {"shared"},
    {"_fork", "_spool", "_ipc"},
    {"_collectors"},
    {"_runtime"},
    {"__init__"},
    {"auto", "_boot"},
    {"_export"},
    {"_daemon", "_analysis"},
    {"_outside"},
    {"_cluster", "_kineto"},
    {"_cli"},
    {"__main__"},
]


def row_of(part):
    return next((index for index, row in enumerate(ROWS) if part in row), 1)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "forksafe_prof":
            yield from (name.name if name.name.startswith("_") else "__init__" for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("forksafe_prof."):
            yield node.module.split(".")[1]


def test_imports_run_one_way():
    upward = set()
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for imported in set(imported_parts(path)) - {part}:
            if row_of(imported) >= row_of(part) and (row_of(imported), row_of(part)) != (1, 1):
                upward.add((path.name, imported))
    assert upward == {("tracing.py", "_export")}  # to export a trace() that has ended


def test_the_public_names():
    public = {name for name in vars(forksafe_prof) if not name.startswith("_")} - {"auto"}
    assert public == set(forksafe_prof.__all__)
    assert public == {"start", "stop", "trace", "status", "set_role", "fork_guard", "FsprofError"} | {
        *("span", "instant", "counter", "step")
    }
    assert {path.stem for path in PACKAGE.iterdir() if not path.name.startswith("_")} == {"auto", "py"}


def test_a_recording_worker_loads_only_a_few_small_modules(lab):
    lab.start_daemon()
    program = lab.script("""
        import sys
        before = set(sys.modules)
        import forksafe_prof.auto
        wait_for(lambda: forksafe_prof.status()["connected"])
        tell()
        wait_for(lambda: forksafe_prof.status()["collectors"])
        tell(*{name.partition(".")[0] for name in set(sys.modules) - before})
    """)
    worker = lab.spawn(lab.python, program)
    worker.hear()
    lab.start_fsprof("trace", "-d", "1m")
    allowed = {"forksafe_prof", "__future__", "atexit", "errno", "gc", "struct", "_struct", "_tracemalloc"}
    assert {"forksafe_prof"} <= set(worker.hear().split()) <= allowed
