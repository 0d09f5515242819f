"""Which armed descendants a capture names as unresponsive."""

from types import SimpleNamespace

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._spool import descendants, owner
from forksafe_prof._spool.selection import Selection
from tests.programs import Puppet


def test_a_child_that_was_only_seen_as_a_newborn_is_not_called_unresponsive(lab, monkeypatch):
    """The last scan of `fsprof run` is well before the end, and can fall between a fork and its exec."""
    puppet = Puppet(lab)
    child = puppet("child('os.kill(os.getpid(), signal.SIGSTOP)')")
    puppet(f"os.waitpid({child}, os.WUNTRACED)")
    selection = Selection(((puppet.pid, 0),), namespace=procfs.pid_namespace())
    capture = owner.begin(str(lab.home), selection, {}, "")
    scan = descendants.DescendantScan(str(lab.home), capture, python_only=True)
    now_ns = procfs.stat(child).start_ns + MS_NS
    monkeypatch.setattr(descendants, "core", SimpleNamespace(now_ns=lambda: now_ns))
    assert scan.scan() == 1
    now_ns += SECOND_NS
    assert scan.missing() == []
    scan.scan()
    (found,) = scan.missing()
    assert (found["pid"], found["outcome"], found["reason"]) == (str(child), "unresponsive", "it is stopped")
