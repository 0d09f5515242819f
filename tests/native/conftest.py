import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.worker.fork.conftest import add_probes

HERE = Path(__file__).parent
NATIVE = ROOT / "src/forksafe_prof/_native"


@pytest.fixture(scope="session")
def reader_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("reader") / "reader.so"
    sources = [*NATIVE.glob("cpython/reader*.c"), HERE / "reader_driver.c"]
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{NATIVE}"]
    flags = ["-O2", "-DNDEBUG", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    subprocess.run(["cc", *flags, *includes, *sources, "-o", library], check=True)
    return library


@pytest.fixture
def reader_lab(lab, reader_library):
    """Its programs can import reader_driver, which is the reader without the rest of the product."""
    (lab.site / "reader_driver.py").symlink_to(HERE / "reader_driver.py")
    lab.env |= {"READER_LIBRARY": str(reader_library), "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    return lab


@pytest.fixture
def probes(lab, tmp_path_factory):
    add_probes(lab, tmp_path_factory)
