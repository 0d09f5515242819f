"""Healthy: two pool workers stay busy with many even, well-sized tasks."""

import heapq
import multiprocessing as mp
import random
from concurrent.futures import ProcessPoolExecutor, as_completed

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def draw_arrivals(rng, count):
    return sorted(rng.uniform(0, count) for _ in range(count))


def allot_platforms(arrivals, rng):
    free, delays = [0.0] * 6, []
    for arrival in arrivals:
        start = max(arrival, heapq.heappop(free))
        heapq.heappush(free, start + 3 + 4 * rng.random())
        delays.append(start - arrival)
    return delays


def summarise(delays):
    ranked = sorted(round(delay, 1) for delay in delays)
    return ranked[len(ranked) * 95 // 100]


def simulate_day(seed):
    rng = random.Random(seed)
    return summarise(allot_platforms(draw_arrivals(rng, 60_000), rng))


def main():
    with ProcessPoolExecutor(2, mp.get_context("fork")) as pool:
        futures = [pool.submit(simulate_day, seed) for seed in range(90)]
        print(max(future.result() for future in as_completed(futures)))


if __name__ == "__main__":
    main()
