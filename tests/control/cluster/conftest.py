import importlib.util

import pytest

from tests.control.cluster import network, openssh
from tests.control.cluster.simulated import SimulatedHosts


@pytest.fixture
def torch(lab):
    """Only the programs under test import it."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed: pip install torch==2.13.0 numpy")
    lab.env["OMP_NUM_THREADS"] = "1"
    lab.hang_s = 240


@pytest.fixture
def hosts(lab):
    hosts = SimulatedHosts(lab)
    yield hosts
    hosts.close()


@pytest.fixture
def nodes(lab):
    """Three hosts that run sshd. The clocks of one are seven seconds ahead."""
    network.require("sshd", "ssh", "ip", "gcc")
    nodes = network.Network(lab, {"node1": 0, "node2": 0, "node3": 7})
    openssh.serve(lab, nodes)
    return nodes
