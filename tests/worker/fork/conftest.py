import shutil
from pathlib import Path

import pytest


@pytest.fixture
def lab(lab):
    """Its programs can import `probes`."""
    shutil.copy(Path(__file__).with_name("probes.py"), lab.folder)
    return lab
