"""Names for the frames of an import: "import sklearn", in place of importlib's functions and `<module>`."""

import re

from forksafe_prof._report.frames import Function

# A stack does not say which module is being imported until that module's code runs.
LOADING = Function("import (finding and loading)")
MACHINERY = "<frozen importlib."  # how the files of its functions begin

_PREFIX = "import "
_LIBRARY_FOLDER = re.compile(r".*(/(site|dist)-packages|/lib(64)?/python3[.\dt]*)/")
_FROZEN = re.compile(r"<frozen (\w+)")


def is_import(function: Function) -> bool:
    """Whether it is a frame that this file named."""
    return function.name.startswith(_PREFIX)


def import_of(function: Function) -> Function | None:
    """What stands for a module's top-level code while it is imported. None for any other function.

    A module of the user's keeps its file and line. A library's modules are many and small, so they are all
    one function, with the name of their package.
    """
    if function.name != "<module>":
        return None
    if frozen := _FROZEN.match(function.file):
        return Function(_PREFIX + frozen[1])
    if not function.file or function.file.startswith("<"):  # the text of an exec()
        return None
    path = function.file.removesuffix(".py").removesuffix("/__init__")
    if function.is_own_code():
        return function._replace(name=_PREFIX + path.rpartition("/")[2])
    return Function(_PREFIX + _LIBRARY_FOLDER.sub("", path).partition("/")[0])
