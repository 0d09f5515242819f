"""Nothing is wrong: the steps are even, and the loader keeps ahead of them."""

from multiprocessing import Process, Queue

import numpy as np

import forksafe_prof

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def produce(batches):
    rng = np.random.default_rng(2)
    for _ in range(240):
        x = rng.normal(size=(128, 24))
        batches.put((x, (x[:, 0] + x[:, 1] > 0) * 1.0))


def forward(x, w):
    return 1 / (1 + np.exp(-(x @ w)))


def gradient(x, error, w):
    return x.T @ error / len(x) + 0.001 * w


def clip(g):
    return g / max(1.0, np.linalg.norm(g))


if __name__ == "__main__":
    batches = Queue(6)
    loader = Process(target=produce, args=(batches,))
    loader.start()
    w = np.zeros(24)
    for _ in range(240):
        forksafe_prof.step()
        x, y = batches.get()
        for _ in range(380):
            w -= 0.01 * clip(gradient(x, forward(x, w) - y, w))
    loader.join()
    assert w[0] > 0
