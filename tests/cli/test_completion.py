"""Shell completion, through the script that click gives bash."""

import shlex

import click
import pytest

from forksafe_prof._cli import options
from forksafe_prof._cli.main import _fsprof

pytestmark = pytest.mark.skipif(not hasattr(click.ParamType, "shell_complete"), reason="it needs click 8")

# Outside a terminal there is no real compopt, so this one prints the request to offer files.
COMPLETE = """
PATH=${PYTHON%/*}:$PATH
eval "$(_FSPROF_COMPLETE=bash_source fsprof)"
compopt() { echo compopt "$@"; }
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
_fsprof_completion fsprof
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("re", "report recover"),
        ("trace --st", "--steps"),
        ("report t.json ''", "compopt -o default"),
        ("run -- python tr", "compopt -o default"),
    ],
)
def test_bash_offers_commands_flags_and_files(lab, line, offered):
    bash = lab.spawn("bash", "-c", COMPLETE, "bash", "fsprof", *shlex.split(line), env={"PYTHON": lab.python})
    assert bash.finish().stdout.strip() == offered


def test_every_parameter_that_names_a_file_offers_files():
    context = click.Context(_fsprof)
    for name in _fsprof.list_commands(context):
        for parameter in _fsprof.get_command(context, name).params:
            if (parameter.metavar or parameter.name).upper().startswith(("FILE", "OUT", "SPOOL")):
                assert parameter.type is options.FILE, (name, parameter.name)
