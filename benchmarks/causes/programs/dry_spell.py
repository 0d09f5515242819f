"""Training steps wait for a loader that downloads its shards one at a time."""

import sys
import time
from multiprocessing import Process, Queue
from multiprocessing.pool import ThreadPool

import numpy as np

import forksafe_prof

EXPECTED = {
    "kinds": ["input-starvation", "slow-stage"],
    "functions": ["get_shard", "feed", "train"],
    "words": [],
    "has_fix": True,
}
FIXED = sys.argv[1:] == ["fixed"]


def get_shard(n):
    time.sleep(0.03)  # the object store's latency
    return np.random.default_rng(n).normal(size=(64, 32))


def feed(batches):
    with ThreadPool(4 if FIXED else 1) as downloads:
        for shard in downloads.imap(get_shard, range(85)):
            batches.put(shard)


def train(batches):
    weights = np.zeros(32)
    for _ in range(85):
        forksafe_prof.step()
        x = batches.get()
        for _ in range(700):
            weights -= 0.001 * x.T @ (np.tanh(x @ weights) - (x[:, 0] > 0))
    return weights


if __name__ == "__main__":
    batches = Queue(8)
    loader = Process(target=feed, args=(batches,))
    loader.start()
    assert np.isfinite(train(batches)).all()
    loader.join()
