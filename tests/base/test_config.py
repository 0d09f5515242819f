"""Durations, sizes and the config file."""

import pytest

from forksafe_prof._base.config_file import ConfigFile
from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.settings import Settings
from forksafe_prof._base.units import parse_duration_ns, parse_size
from tests.programs import Puppet, capture, end_capture
from tests.support import wait_for

CLEAN = '# défauts\nrate = 250\npython = "off"\nmax_size = "2MB"\nfork_deadline = "50ms"\nmin_call = "10us"\n'
CLEAN += "ops = true\n"


@pytest.mark.parametrize(
    ("text", "seconds"), [("500ms", 0.5), ("2s", 2), ("1.5", 1.5), ("1m", 60), (" 2 S ", 2), (0.25, 0.25)]
)
def test_durations(text, seconds):
    assert parse_duration_ns(text) == seconds * 1e9


@pytest.mark.parametrize("text", ["", "s", "-1s", "2x", "nan", "inf", "1e999", "1,5", True, None])
def test_bad_durations_are_named(text):
    with pytest.raises(UsageError, match=repr(text)):
        parse_duration_ns(text)


def test_sizes():
    assert [parse_size(text) for text in ("1GB", "1.5 mb", "64KiB", 100)] == [10**9, 1_500_000, 65536, 100]


def read(tmp_path, monkeypatch, data):
    (tmp_path / "c.toml").write_bytes(data)
    monkeypatch.setenv("FSPROF_CONFIG", str(tmp_path / "c.toml"))
    return ConfigFile()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_a_config_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, newline):
    config = read(tmp_path, monkeypatch, CLEAN.replace("\n", newline).encode(encoding))
    assert config.error is None
    expected = {"python": "off", "rate": 250, "max_size": 2e6, "fork_deadline": 0.05}
    assert config.settings.as_data() == Settings().as_data() | expected | {"ops": True, "min_call": 1e-5}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_utf_16_config_file_is_refused_with_the_cure(tmp_path, monkeypatch, encoding):
    config = read(tmp_path, monkeypatch, CLEAN.encode(encoding))
    assert "c.toml" in config.error and "UTF-16" in config.error and "save it as UTF-8" in config.error
    assert config.settings.rate_hz == 100


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"rate = ", "Invalid value"),
        (b"rtae = 5", "'rtae'"),
        (b"rate = true", "True"),
        (b'python = "\xe9"', r"'\udce9' is not"),
        (b"[fsprof]\nrate = 5", "'fsprof'"),
        (b"fork_deadline = 100", "a bare number is seconds"),
        (b"#" * 70_000, "64 KiB"),
        (b"a = " + b"[" * 5000, "c.toml"),
    ],
    ids=range(8),
)
def test_a_bad_config_file_names_the_cause(tmp_path, monkeypatch, data, named):
    config = read(tmp_path, monkeypatch, data)
    assert named in config.error
    assert config.settings.rate_hz == 100


def test_a_worker_rereads_the_file_and_keeps_the_last_good_settings(lab):
    def save(text):
        (lab.folder / "new").write_text(text)
        (lab.folder / "new").rename(lab.folder / "c.toml")

    save("rate = 10")
    puppet = Puppet(lab, {"FSPROF_CONFIG": "c.toml"})
    assert puppet("fp.status()['settings']['rate']") == 10
    save('python = "off"')
    wait_for(lambda: puppet("fp.status()['settings']['python']") == "off")
    save('pyhton = "sample"')
    assert "'pyhton'" in wait_for(puppet.problems)["config"]

    command = capture(lab)
    puppet("recording()")
    assert end_capture(lab, command).processes[puppet.pid]["collectors"]["python"].startswith("switched off")
    assert (
        f"worker {puppet.pid}: {lab.folder}/c.toml: unknown setting 'pyhton'" in lab.fsprof("doctor").stdout
    )
    assert "'pyhton'" in lab.fsprof("doctor", code=1, env={"FSPROF_CONFIG": "c.toml"}).stdout
    save("")
    wait_for(lambda: not puppet.problems())
    puppet.finish()
