import pytest

from tests.cluster import network, openssh
from tests.cluster.simulated import SimulatedHosts
from tests.pytorch.conftest import torch  # noqa: F401 - a fixture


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
