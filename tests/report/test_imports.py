"""An import reads "import sklearn", wherever stacks are shown."""

import json
import sys

import pytest

from forksafe_prof._report import frames
from forksafe_prof._report.frames import Function
from forksafe_prof._report.stacks import Stacks

SITE = "/env/lib/python3.13/site-packages"
MAIN = ("main", "/job/train.py", 3)
FIND = ("_find_and_load", "<frozen importlib._bootstrap>", 1)
FROM = ("_handle_fromlist", "<frozen importlib._bootstrap>", 2)
EXEC = ("exec_module", "<frozen importlib._bootstrap_external>", 3), ("<built-in function exec>", "", 0)


def module(file):
    return "<module>", file, 1


SKLEARN, BASE = module(f"{SITE}/sklearn/__init__.py"), module(f"{SITE}/sklearn/base.py")


@pytest.mark.parametrize(
    ("stack", "wanted"),
    [
        ([FIND], "import (finding and loading)"),
        ([FIND, SKLEARN], "import sklearn"),
        ([FROM, BASE], "import sklearn"),
        ([FIND, SKLEARN, FIND, BASE, FIND], "import sklearn"),
        ([FIND, *EXEC, SKLEARN, FIND, *EXEC, module(f"{SITE}/six.py")], "import sklearn;import six"),
        ([FIND, ("exec_module", f"{SITE}/_pytest/rewrite.py", 9), BASE], "import sklearn"),
        ([FIND, BASE, ("check", BASE[1], 9), module("<string>")], "import sklearn;check;<module>"),
        ([FIND, module("/usr/lib/python3.13/json/decoder.py")], "import json"),
        ([FIND, module("<frozen os>")], "import os"),
        ([FIND, module("torch/nn/__init__.py")], "import torch"),  # as Kineto writes it
        ([FIND, module("/job/data/__init__.py"), FIND, SKLEARN], "import data;import sklearn"),
    ],
)
def test_frames_are_named_after_what_is_imported(stack, wanted):
    found = Stacks().stack_of([MAIN, *stack])
    assert ";".join(function.name for function in found.functions()) == f"main;{wanted}"
    assert found.marks & frames.IMPORT and found.importing.name == wanted.split(";")[0]


def test_the_users_innermost_frame_is_still_the_owner():
    stacks = Stacks()
    assert stacks.stack_of([MAIN, FIND, SKLEARN]).own == MAIN
    own = stacks.stack_of([MAIN, FIND, module("/job/data.py"), FIND, SKLEARN]).own
    assert own == Function("import data", "/job/data.py", 1)
    script = stacks.stack_of([module("/job/train.py")])
    assert (script.function.name, script.importing) == ("<module>", None)


def test_the_summary_the_tables_and_the_exports_all_use_the_name(lab):
    package = lab.folder / "site-packages" / "heavy"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from heavy import part")
    (package / "part.py").write_text("import time\nwhile time.process_time() < 0.7: pass")
    (lab.folder / "job.py").write_text(
        "import sys\nsys.path.append(sys.path[0] + '/site-packages')\nimport heavy"
    )
    summary = lab.fsprof("run", "-o", "t.json", sys.executable, "job.py").stderr
    files = "--collapsed", "c.txt", "--speedscope", "s.json", "--html", "t.html"
    printed = lab.fsprof("report", "t.json", "--json", *files).stdout
    for text in (summary, printed, *((lab.folder / name).read_text() for name in files[1::2])):
        assert "import heavy" in text and "_find_and_load" not in text
    (role,) = json.loads(printed)["roles"]
    assert "import heavy" in [row["name"] for row in role["by_total"]]
    assert "import heavy" in [row["source"] for row in role["by_line"]]
