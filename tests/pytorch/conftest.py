import importlib.util

import pytest


@pytest.fixture(autouse=True)
def torch(lab):
    """Only the programs under test import it."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed: pip install torch==2.13.0 numpy")
    # Freed memory is unmapped at once, which turns silent corruption into a crash.
    lab.env |= {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TOP_PAD_": "0", "OMP_NUM_THREADS": "1"}
    lab.env["TORCHINDUCTOR_CACHE_DIR"] = str(lab.folder / "inductor")
    lab.hang_s = 500  # the compile example is minutes of work for a shared core
