"""Makes private copies of the shipped C and Python, with a switch point before each step."""

import ast
import builtins
import ctypes
import importlib.util
import re
import subprocess
import sysconfig
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
PACKAGE = HERE.parents[3] / "src" / "forksafe_prof"
NATIVE = PACKAGE / "_native"

C_FILES = (
    "runtime/threads.c",
    "runtime/thread_bindings.c",
    "runtime/work.c",
    "runtime/futex_event.c",
    "runtime/types.c",
    "sample/sampling.c",
    "monitor/monitor.c",
    "monitor/state.c",
    "monitor/bindings.c",
)
PYTHON_FILES = ("fork/guard.py", "fork/lock.py", "fork/protocol.py", "fork/hooks.py", "lifecycle.py")

# Puts the shipped variables side by side, so that one copy resets them for the next schedule. All that
# futex_event.c has is a type, which the interpreter changes.
LINKER_SCRIPT = """
SECTIONS {
    .statics : {
        statics_begin = .;
        EXCLUDE_FILE(*futex_event.shipped.o) *.shipped.o(.data .data.rel .data.rel.local .bss)
        statics_end = .;
    }
} INSERT AFTER .data;
"""


class Edit(NamedTuple):
    """A change to one shipped file. A bug is a list of them."""

    file: str
    right: str
    wrong: str


def _read(folder, name, bug):
    text = (folder / name).read_text()
    for file, right, wrong in bug:
        if file == name:
            assert text.count(right) == 1, f"{name} has changed, so say anew how to put this bug back"
            text = text.replace(right, wrong)
    return text


class NativeBuilder:
    def __init__(self, folder):
        self._folder = folder
        self._objects = {name: self._compile_shipped(name, (), folder) for name in C_FILES}
        self._objects["stand_ins"] = self._compile((HERE / "stand_ins.c").read_text(), folder / "stand_ins.o")
        self._objects["rest"] = self._compile(self._define_the_rest(), folder / "rest.o", prelude=False)
        (folder / "statics.ld").write_text(LINKER_SCRIPT)

    def load(self, bug=()):
        """Returns a new module, with variables of its own."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        objects = dict(self._objects)
        for name in {edit.file for edit in bug}.intersection(C_FILES):
            objects[name] = self._compile_shipped(name, bug, folder)
        library = folder / "scheduled_core.so"
        script = f"-Wl,-T,{self._folder / 'statics.ld'}"
        subprocess.run(["cc", "-shared", script, *objects.values(), "-o", library], check=True)
        spec = importlib.util.spec_from_file_location(library.stem, library)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _compile_shipped(self, name, bug, folder):
        text = f'#line 1 "{name}"\n' + _read(NATIVE, name, bug)
        return self._compile(text, folder / f"{Path(name).stem}.shipped.o")

    def _compile(self, text, output, prelude=True):
        flags = ["-c", "-fPIC", "-std=gnu11", "-fvisibility=hidden", f"-I{NATIVE}"]
        flags += [f"-I{sysconfig.get_path('include')}", "-include", HERE / "prelude.h"] if prelude else []
        subprocess.run(["cc", *flags, "-xc", "-", "-o", output], input=text, text=True, check=True)
        return output

    def _define_the_rest(self):
        """C for what our headers declare and nothing here defines: functions that return 0, and zeros."""
        listing = subprocess.check_output(["nm", "-gP", *self._objects.values()], text=True)
        symbols = re.findall(r"^(\w+) (\w)", listing, re.MULTILINE)
        missing = {name for name, _ in symbols} - {name for name, kind in symbols if kind != "U"}
        headers = "".join(path.read_text() for path in NATIVE.glob("*/*.h"))
        ours = missing & set(re.findall(r"\w+", headers))
        process = ctypes.CDLL(None)
        return "\n".join(
            f"long {name}(void) {{ return 0; }}" if f"{name}(" in headers else f"long {name}[64];"
            for name in sorted(ours)
            if not hasattr(process, name)
        )


class _AddSwitchPoints(ast.NodeTransformer):
    """Before each statement of each function."""

    def __init__(self, file):
        self._file, self._function = file, None

    def visit_FunctionDef(self, node):
        outer, self._function = self._function, node.name
        self.generic_visit(node)
        self._function = outer
        return node

    def visit(self, node):
        super().visit(node)
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_step = isinstance(node, ast.stmt) and not isinstance(node, ast.Global | ast.Try)
        if not self._function or not is_step or is_docstring:
            return node
        site = ast.Constant(f"{self._file}:{node.lineno} {self._function}")
        return [
            ast.copy_location(ast.Expr(ast.Call(ast.Name("switch_point", ast.Load()), [site], [])), node),
            node,
        ]


def load_python(stand_ins, switch_point, bug=()):
    """Returns the copies by their short names. `stand_ins` replaces what they import `from` elsewhere."""
    copies = {}

    def import_(module, globals=None, locals=None, names=(), level=0):
        if copy := copies.get(module.rpartition(".")[2]):
            return copy
        found = __import__(module, globals, locals, names, level)
        replaced = {name: value for name, value in (stand_ins | copies).items() if name in (names or ())}
        return types.SimpleNamespace(**vars(found) | replaced) if replaced else found

    for name in PYTHON_FILES:
        tree = _AddSwitchPoints(name).visit(ast.parse(_read(PACKAGE / "_worker", name, bug)))
        copy = types.ModuleType(Path(name).stem)
        copy.__builtins__ = vars(builtins) | {"__import__": import_}
        copy.switch_point = switch_point
        exec(compile(ast.fix_missing_locations(tree), PACKAGE / "_worker" / name, "exec"), vars(copy))
        copies[copy.__name__] = copy
    return copies
