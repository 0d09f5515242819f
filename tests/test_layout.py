"""The public names, the order of imports, and what a worker loads. docs/design.md has the same rows."""

import ast
import graphlib
import sys

import forksafe_prof
from tests.support import ROOT

PACKAGE = ROOT / "src/forksafe_prof"
# A part imports only from rows above its own.
IN_THE_JOB = ["_native", "_base", "_spool", "_notebook", "_worker", "__init__", "auto", "_boot"]
OUTSIDE_THE_JOB = ["_thinning", "_formats", "_export", "_report", "_control", "_cli", "__main__"]
ROWS = IN_THE_JOB + OUTSIDE_THE_JOB
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imported_names(path):
    """Every import in a file, those inside functions too, as dotted names."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which these tests cannot follow"
            yield from (f"{node.module}.{name.name}" for name in node.names)


def own_imports(module):
    """The modules of ours that this one imports."""
    for name in imported_names(MODULES[module]):
        top, *parts = name.split(".")
        if top == "forksafe_prof":
            starts = [parts[:length] for length in range(len(parts), -1, -1)]
            names = (".".join(start + ending) for start in starts for ending in ([], ["__init__"]))
            yield next(name for name in names if name in MODULES)


def part_of(module):
    return module.partition(".")[0]


def test_a_part_imports_only_from_rows_above_it():
    assert {part_of(module) for module in MODULES} == set(ROWS)
    downward = {
        (module, imported)
        for module in MODULES
        for imported in own_imports(module)
        if ROWS.index(part_of(imported)) > ROWS.index(part_of(module))
    }
    assert downward == {("_worker.tracing", "_export.export")}  # to export a trace() that has ended


def test_imports_have_no_cycle():
    """Imports inside functions and under TYPE_CHECKING count too. A CycleError names the modules."""
    graph = {module: set(own_imports(module)) for module in MODULES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("_worker.worker") < order.index("_worker.lifecycle")


def test_code_in_the_job_imports_only_the_standard_library():
    foreign = {
        (module, name.partition(".")[0])
        for module, path in MODULES.items()
        if part_of(module) in IN_THE_JOB
        for name in imported_names(path)
        if name.partition(".")[0] not in {"forksafe_prof", *sys.stdlib_module_names, "_sha2"}  # from 3.12
    }
    assert foreign == {("_notebook.magic", "IPython")}  # which is what imports that module


def test_the_public_names():
    public = {name for name in vars(forksafe_prof) if not name.startswith("_")} - {"auto"}
    public.remove("load_ipython_extension")  # for IPython to call, by this name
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


def test_importing_loads_nothing_that_only_a_notebook_needs(lab):
    loaded = lab.run("""
        import sys, forksafe_prof
        with forksafe_prof.trace("t.json"): pass
        print(*(name for name in sys.modules if "IPython" in name or "notebook" in name))
    """)
    assert loaded.split() == []
