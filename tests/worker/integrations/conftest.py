from tests.worker.fork.conftest import lab  # noqa: F401 - its programs can import `probes`
