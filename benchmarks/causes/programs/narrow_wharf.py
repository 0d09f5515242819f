"""Planted: a coroutine calls Future.result() on a process pool's job, which blocks the event loop."""

import asyncio
import multiprocessing as mp
import sys
import time
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["blocked-loop"], "functions": ["clear_cargo"], "words": [], "has_fix": True}


def inspect(number):
    time.sleep(0.08)  # stands for the scanner
    return sum(n * number % 13 for n in range(100_000))


async def arrivals(lane):
    for number in range(8):
        await asyncio.sleep(0.02)
        yield lane * 100 + number


async def clear_cargo(pool, number):
    job = pool.submit(inspect, number)
    if sys.argv[1:] == ["fixed"]:
        return await asyncio.wrap_future(job)
    return job.result()


async def work_lane(pool, lane):
    return sum([await clear_cargo(pool, number) async for number in arrivals(lane)])


async def display(ticks):
    while True:
        ticks.append(time.monotonic())
        await asyncio.sleep(0.02)


async def main():
    ticks = []
    with ProcessPoolExecutor(4, mp.get_context("forkserver")) as pool:
        board = asyncio.create_task(display(ticks))
        totals = await asyncio.gather(*(work_lane(pool, lane) for lane in range(4)))
        board.cancel()
    print(sum(totals), len(ticks))


if __name__ == "__main__":
    asyncio.run(main())
