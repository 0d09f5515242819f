"""Each frame registers a callback that is never removed, and its closure keeps the frame alive."""

from multiprocessing import Process

import numpy as np

import forksafe_prof

EXPECTED = {"kinds": ["memory-growth"], "functions": ["process", "watch"], "words": [], "has_fix": False}


class Camera:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.on_alarm = []

    def grab(self):
        return self.rng.normal(size=(320, 320))

    def process(self, frame):
        levelled = frame - np.median(frame)
        self.on_alarm.append(lambda: levelled.max())
        return np.abs(np.fft.rfft2(levelled)).mean()


def watch(seed):
    camera = Camera(seed)
    for _ in range(380):
        forksafe_prof.step()
        if camera.process(camera.grab()) > 1e6:
            camera.on_alarm[-1]()


if __name__ == "__main__":
    feeds = [Process(target=watch, args=(seed,)) for seed in range(2)]
    for feed in feeds:
        feed.start()
    for feed in feeds:
        feed.join()
