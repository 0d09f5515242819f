"""Healthy: a stepping loop with even steps, whose prefetching thread always has the next batch ready."""

import math
import queue
import random
import threading
import time

try:
    import forksafe_prof
except ImportError:
    forksafe_prof = None

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def prefetched(count):
    ready = queue.Queue(4)

    def fill():
        rng = random.Random(3)
        for _ in range(count):
            time.sleep(0.001)
            ready.put([rng.random() for _ in range(500)])

    threading.Thread(target=fill, daemon=True).start()
    for _ in range(count):
        yield ready.get()


class Model:
    def __init__(self):
        self.weights = [0.1] * 200

    def forward(self, batch):
        return [sum(math.tanh(weight * x) for x in batch) for weight in self.weights]

    def backward(self, batch, outputs):
        return [sum((output - 100) * x * 1e-6 for x in batch) for output in outputs]

    def regularise(self, batch):
        return [sum(abs(weight - x) * 1e-7 for x in batch) for weight in self.weights]

    def learn(self, batch):
        slopes = self.backward(batch, self.forward(batch))
        terms = zip(self.weights, slopes, self.regularise(batch), strict=True)
        self.weights = [weight - slope - penalty for weight, slope, penalty in terms]


def main():
    model = Model()
    for batch in prefetched(130):
        model.learn(batch)
        if forksafe_prof:
            forksafe_prof.step()
    print(f"{model.weights[0]:.3f}")


if __name__ == "__main__":
    main()
