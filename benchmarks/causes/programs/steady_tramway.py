"""Healthy: a producer paced at 50 readings a second feeds a consumer process that easily keeps up."""

import json
import multiprocessing as mp
import statistics
import time
from collections import deque

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def ticks(rate, seconds):
    start = time.monotonic()
    for number in range(rate * seconds):
        time.sleep(max(0.0, start + number / rate - time.monotonic()))
        yield number


def odometer(out):
    for number in ticks(50, 3):
        out.put(json.dumps([(number * wheel) % 40 for wheel in range(64)]))
    out.put(None)


def dashboard(source):
    window = deque(maxlen=640)
    for message in iter(source.get, None):
        window.extend(json.loads(message))
        spread = statistics.pstdev(window)
    print(f"{spread:.2f}")


if __name__ == "__main__":
    context = mp.get_context("spawn")
    readings = context.Queue(100)
    consumer = context.Process(target=dashboard, args=(readings,))
    consumer.start()
    odometer(readings)
    consumer.join()
