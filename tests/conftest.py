import os
import signal

import pytest

from tests.perfetto import engine
from tests.support import Lab


def pytest_configure():
    # A shell's background job ignores Ctrl-C, nohup a hang-up, and `$(...)` the terminal's stops. The
    # programs under test would inherit that, but they do not inherit a handler.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for ignored in (signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN):
        if signal.getsignal(ignored) is signal.SIG_IGN:
            signal.signal(ignored, lambda number, frame: None)


@pytest.fixture(autouse=True, scope="session")
def _own_fsprof_dir(tmp_path_factory):
    """For tests that write a trace in this process: that leaves a note in FSPROF_DIR while it lasts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSPROF_DIR", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def perfetto():
    if reason := engine.missing():
        pytest.skip(reason)
    return engine


def _fail_if_skipped(report):
    """CI installs all that the tests need, so a skip there is a test that has silently stopped running."""
    if report.skipped and os.environ.get("FSPROF_TESTS_MUST_RUN"):
        report.outcome = "failed"
        report.longrepr = f"skipped where every test must run: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    does_not_apply = any(mark.args[0] for mark in item.iter_markers("skipif"))
    return report if does_not_apply else _fail_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for need in {"perfetto", "torch"}.intersection(item.fixturenames):
            item.add_marker(need)
        if "torch" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(600))
