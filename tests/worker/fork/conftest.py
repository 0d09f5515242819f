import functools
import shutil
from pathlib import Path

import pytest

from stress import preload
from tests.support import ROOT


@functools.cache
def _preloaded(folder):
    return preload.build(folder)


def add_probes(lab, tmp_path_factory):
    """Lets its programs import `probes`."""
    shutil.copy(Path(__file__).with_name("probes.py"), lab.folder)
    shutil.copy(ROOT / "stress/job/traps.py", lab.folder)
    library = _preloaded(tmp_path_factory.getbasetemp())
    lab.env["LD_PRELOAD"] = f"{lab.env.get('LD_PRELOAD', '')} {library}".strip()  # a sanitizer must be first


@pytest.fixture
def lab(lab, tmp_path_factory):
    add_probes(lab, tmp_path_factory)
    # AddressSanitizer keeps freed memory in a quarantine, whose lock it does not take for a fork. A thread
    # holds that lock as it ends, and a child that is forked just then spins for ever in free().
    if "ASAN_OPTIONS" in lab.env:
        lab.env["ASAN_OPTIONS"] += ":quarantine_size_mb=0:thread_local_quarantine_size_kb=0"
    return lab
