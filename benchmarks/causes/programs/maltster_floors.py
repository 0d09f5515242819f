"""The last of three asyncio stages is the slowest, and its unbounded queue piles up."""

import asyncio
import sys

EXPECTED = {"kinds": ["slow-stage"], "functions": ["cure"], "words": [], "has_fix": True}


async def steep(sink):
    for batch in range(130):
        await asyncio.sleep(0.004)
        await sink.put(batch)


async def turn(source, sink):
    while True:
        batch = await source.get()
        await asyncio.sleep(0.003)
        await sink.put(batch)
        source.task_done()


async def cure(source):
    while True:
        await source.get()
        await asyncio.sleep(0.02)
        source.task_done()


async def main(fixed):
    wet, green = asyncio.Queue(), asyncio.Queue()
    tasks = [asyncio.create_task(turn(wet, green))]
    tasks += [asyncio.create_task(cure(green)) for _ in range(5 if fixed else 1)]
    await steep(wet)
    await wet.join()
    await green.join()
    for task in tasks:
        task.cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] == ["fixed"]))
