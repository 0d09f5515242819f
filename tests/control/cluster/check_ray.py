"""A local Ray cluster. It runs only when named: pytest tests/control/cluster/check_ray.py

Needs root and `pip install ray`. Ray probes outside addresses, so it gets a test host with no way out.
"""

import importlib.util
import json

import pytest

from tests.control.cluster.network import HEAD, Network, require

DRIVER = """
    import os, sys, time, ray

    def spin_in_actor():
        end = time.monotonic() + 0.05
        while time.monotonic() < end:
            pass

    @ray.remote(num_cpus=0)
    class Rollout:
        def pid(self):
            return os.getpid()

        def work(self):
            while True:
                spin_in_actor()
                time.sleep(0.05)

    ray.init(
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=80_000_000,
        _temp_dir="/run/ray",
        _node_ip_address=sys.argv[1],
        log_to_driver=False,
        runtime_env={"env_vars": {"FSPROF": "1"}},
    )
    actors = [Rollout.remote() for _ in range(2)]
    pids = ray.get([actor.pid.remote() for actor in actors])
    for actor in actors:
        actor.work.remote()
    tell(*pids)
    hear()
    ray.shutdown()
"""


def test_actors_are_listed_and_traced_with_only_the_variable_set(lab):
    require("ip")
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed: pip install ray")
    lab.hang_s = 100
    lab.env |= {"RAY_USAGE_STATS_ENABLED": "0", "HOME": str(lab.folder)}
    network = Network(lab, {})
    driver = network.spawn(HEAD, lab.python, lab.script(DRIVER), network.addresses[HEAD])
    actors = set(map(int, driver.hear().split()))
    listed = {worker["pid"]: worker for worker in json.loads(network.fsprof("ps", "--json").stdout)}
    assert [(listed[pid]["state"], listed[pid]["role"]) for pid in actors] == [("armed", "actor Rollout")] * 2
    network.fsprof("trace", "-d", "2s", "-o", "t.json")
    assert {sample["pid"] for sample in lab.trace("t.json").samples(name="spin_in_actor")} == actors
    driver.tell()
    driver.finish()
