"""Planted: one coroutine of a queue pipeline awaits a slow call per item and holds up the others."""

import asyncio
import sys

EXPECTED = {"kinds": ["slow-stage"], "functions": ["painter", "apply_coat"], "words": [], "has_fix": True}


class Boatyard:
    def __init__(self):
        self.hulls = asyncio.Queue(5)
        self.painted = asyncio.Queue(5)
        self.launched = []

    async def builder(self, count):
        for number in range(count):
            await asyncio.sleep(0.003)
            await self.hulls.put({"hull": number})

    async def apply_coat(self, hull):
        await asyncio.sleep(0.025)
        hull["colour"] = ("red", "blue", "white")[hull["hull"] % 3]

    async def painter(self):
        while True:
            hull = await self.hulls.get()
            await self.apply_coat(hull)
            await self.painted.put(hull)
            self.hulls.task_done()

    async def launcher(self):
        while True:
            hull = await self.painted.get()
            await asyncio.sleep(0.002)
            self.launched.append(hull)
            self.painted.task_done()


async def main():
    yard = Boatyard()
    painters = 8 if sys.argv[1:] == ["fixed"] else 1
    async with asyncio.TaskGroup() as group:
        staff = [group.create_task(yard.painter()) for _ in range(painters)]
        staff.append(group.create_task(yard.launcher()))
        await yard.builder(120)
        await yard.hulls.join()
        await yard.painted.join()
        for task in staff:
            task.cancel()
    print(len(yard.launched))


if __name__ == "__main__":
    asyncio.run(main())
