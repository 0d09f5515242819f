"""The rest of the worker knows the integrations only through their contract and their table."""

import ast
import re

from forksafe_prof._worker.integrations.contract import Integration
from forksafe_prof._worker.integrations.table import INTEGRATIONS
from tests.support import ROOT

WORKER = ROOT / "src/forksafe_prof/_worker"
FOLDER = WORKER / "integrations"
PREFIX = "forksafe_prof._worker.integrations."
LIBRARIES = {path.stem for path in FOLDER.iterdir()} - {"__init__", "__pycache__", "contract", "table"}
OUTSIDE = [path for path in WORKER.rglob("*.py") if FOLDER not in path.parents]
HOOKS = {name for name in vars(Integration) if not name.startswith("_")}


def texts_in(path):
    """Every name and string in a file. Comments and docstrings may speak of any library."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if not (node in docstrings and isinstance(node, ast.Constant)):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def libraries_named_in(path):
    words = {word.lower() for text in texts_in(path) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", text)}
    return words & LIBRARIES


def libraries_imported_by(path):
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    names = [f"{node.module}.{name.name}" for node in imports for name in node.names]
    return {name.removeprefix(PREFIX).partition(".")[0] for name in names} & LIBRARIES


def test_the_table_lists_each_integration_once():
    listed = [type(it).__module__.removeprefix(PREFIX).partition(".")[0] for it in INTEGRATIONS]
    assert sorted(listed) == sorted(LIBRARIES)


def test_only_the_table_names_an_integration():
    named = {
        path: libraries_named_in(path) for path in [*OUTSIDE, FOLDER / "contract.py", FOLDER / "table.py"]
    }
    assert {path: names for path, names in named.items() if names} == {FOLDER / "table.py": LIBRARIES}


def test_no_integration_imports_another():
    pairs = {
        (path.relative_to(FOLDER).parts[0].removesuffix(".py"), library)
        for path in FOLDER.rglob("*.py")
        for library in libraries_imported_by(path)
    }
    assert {(importer, library) for importer, library in pairs if importer != library} == {
        ("table", library) for library in LIBRARIES
    }


def test_each_hook_has_an_integration_that_fills_it():
    assert {name for it in INTEGRATIONS for name in vars(type(it))} >= HOOKS


def test_an_integration_offers_nothing_but_hooks():
    """A hook with a misspelt name would never be called."""
    assert {name for it in INTEGRATIONS for name in vars(type(it)) if not name.startswith("_")} <= HOOKS
