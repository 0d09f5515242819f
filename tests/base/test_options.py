"""The table of options, held against everything else that names an option."""

import inspect
import re

import click
import pytest

import forksafe_prof
from forksafe_prof._base.settings import CAPTURE_OPTIONS, OPTIONS, Settings
from forksafe_prof._cli.main import _fsprof
from forksafe_prof._control.dynolog.protocol import config as kineto_config
from forksafe_prof._control.dynolog.protocol import translation
from forksafe_prof._spool.capture import Capture
from tests.support import ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
# A value for each option that is not its default; and what `status()` makes of it.
CHANGED = {
    "python": ("off", "off"),
    "rate": ("1khz", 1000),
    "min_call": ("2ms", 0.002),
    "max_size": ("5MB", 5_000_000),
    "ops": (True, True),
    "record_shapes": (True, True),
    "gpu": (False, False),
    "flight": ("1m", 60),
    "flight_size": ("4MB", 4_000_000),
    "fork_deadline": ("2s", 2),
}


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def table_under(heading):
    """The rows of the first table, each a list of cells."""
    table = re.search(r"(^\|.*\n)+", REFERENCE.partition(f"\n## {heading}\n")[2], re.MULTILINE)[0]
    return [line.split("|")[1:-1] for line in table.splitlines()[2:]]


def flags_of(command):
    """By the name under which the command gets each."""
    parameters = _fsprof.get_command(None, command).params
    return {
        p.name: p.opts + p.secondary_opts for p in parameters if isinstance(p, click.Option) and not p.hidden
    }


def test_settings_declares_an_attribute_for_each_option():
    assert list(inspect.get_annotations(Settings)) == [option.attribute for option in OPTIONS.values()]


def test_the_reference_has_each_option_with_its_flags_and_default():
    documented = [tuple(map(quoted, row[:3])) for row in table_under("Settings")]
    expected = []
    for name, option in OPTIONS.items():
        flags = [("" if option.per_capture else "run ") + flag for flag in option.flag.split("/") if flag]
        expected.append((flags, [name], [option.default]))
    assert documented == expected


def test_trace_takes_the_capture_options_by_keyword_as_the_reference_says():
    parameters = inspect.signature(forksafe_prof.trace).parameters.values()
    keywords = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
    assert tuple(keywords) == CAPTURE_OPTIONS
    assert all(p.default is None for p in keywords.values())  # any other would hide the config file's value
    assert re.findall(r"'(\w+)'", keywords["python"].annotation) == OPTIONS["python"].metavar.split("|")
    sentence = re.search(r"`trace\(\)` takes the capture options ([^.]*)\.", REFERENCE)[1]
    assert tuple(quoted(sentence)) == CAPTURE_OPTIONS


@pytest.mark.parametrize("name", ["rtae", *(name for name in OPTIONS if name not in CAPTURE_OPTIONS)])
def test_trace_refuses_any_other_name_and_lists_its_own(tmp_path, name):
    with pytest.raises(forksafe_prof.FsprofError, match=f"'{name}'; the options are python, rate,") as raised:
        forksafe_prof.trace(tmp_path / "t.json", **{name: 1})
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("command", ["run", "trace"])
def test_a_command_has_the_flags_of_the_table(command):
    offered = [o for o in OPTIONS.values() if o.flag and (o.per_capture or command == "run")]
    found = {name: flags for name, flags in flags_of(command).items() if name in OPTIONS}
    assert found == {option.name: option.flag.split("/") for option in offered}


def test_the_docs_name_every_flag_of_every_command():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    named = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", docs))
    missing = [
        (command, flags)
        for command in _fsprof.list_commands(None)
        for flags in flags_of(command).values()
        if named.isdisjoint(flags)
    ]
    assert missing == []


def test_the_reference_has_every_environment_variable():
    sources = [path for path in (ROOT / "src/forksafe_prof").rglob("*") if path.suffix in (".py", ".c")]
    used = {name for path in sources for name in re.findall(r'"(FSPROF(?:_[A-Z]+)*)"', path.read_text())}
    assert {quoted(row[0])[0] for row in table_under("Environment")} == used


def test_the_config_file_sets_every_option(lab):
    lines = (f"{name} = {str(CHANGED[name][0]).lower()!r}" for name in OPTIONS)
    (lab.folder / "c.toml").write_text("\n".join(lines))
    expected = {name: shown for name, (_, shown) in CHANGED.items()}
    assert all(expected[name] != default for name, default in Settings().as_data().items())
    program = f"""
        import forksafe_prof.auto
        assert forksafe_prof.status()["settings"] == {expected}, forksafe_prof.status()
    """
    lab.run(program, env={"FSPROF_CONFIG": "c.toml"})


@pytest.mark.parametrize("by", ["flags", "keywords"])
def test_every_capture_option_reaches_the_workers(lab, by):
    """Workers read a capture's options from its control file."""
    given = {name: CHANGED[name][0] for name in CAPTURE_OPTIONS}
    if by == "keywords":
        owner = lab.start(f"""
            import forksafe_prof
            with forksafe_prof.trace("t.json", **{given}):
                tell()
                hear()
        """)
    else:
        words = []
        for name, value in given.items():
            flags = OPTIONS[name].flag.split("/")
            words += [flags[0], value] if isinstance(value, str) else [flags[0 if value else 1]]
        owner = lab.start_fsprof("run", *words, "--", lab.python, lab.script("tell(); hear()"))
    owner.hear()
    (spool,) = lab.spools()
    assert Capture(str(spool)).options == {name: str(value) for name, value in given.items()}
    owner.tell()
    owner.finish()


def test_a_kineto_config_sets_only_capture_options_and_its_keys_are_documented():
    for text in ("ACTIVITY_TYPES=cpu_op", "PROFILE_WITH_STACK=true\nPROFILE_REPORT_INPUT_SHAPES=true"):
        options = translation.options(kineto_config.parse(text))
        assert options.keys() <= set(CAPTURE_OPTIONS)
        assert Settings().updated(options).ops
    section = (ROOT / "docs/dynolog.md").read_text().partition("\n## Config keys\n")[2].partition("\n## ")[0]
    assert set(re.findall(r"`([A-Z]+(?:_[A-Z]+)+)`", section)) == set(kineto_config._CHECKS)
