import functools
import shutil
from pathlib import Path

import pytest

from stress import preload
from tests.support import ROOT


@functools.cache
def _preloaded(folder):
    return preload.build(folder)


@pytest.fixture
def lab(lab, tmp_path_factory):
    """Its programs can import `probes`."""
    shutil.copy(Path(__file__).with_name("probes.py"), lab.folder)
    shutil.copy(ROOT / "stress/job/traps.py", lab.folder)
    lab.env["LD_PRELOAD"] = str(_preloaded(tmp_path_factory.getbasetemp()))
    return lab
