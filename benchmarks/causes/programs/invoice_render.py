"""A coroutine awaits a process pool, whose task is slow."""

import asyncio
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["hot-spot"], "functions": ["lay_out"], "words": [], "has_fix": True}


def lay_out(rows):
    return sum(row * row % 7 for row in range(rows))


async def main(fixed):
    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        rows = 100 if fixed else 2_000_000
        await asyncio.gather(*(loop.run_in_executor(pool, lay_out, rows) for _ in range(40)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] == ["fixed"]))
