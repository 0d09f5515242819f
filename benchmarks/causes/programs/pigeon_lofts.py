"""Nothing is wrong: asyncio tasks wait side by side, and the loop stays free."""

import asyncio
import json
import random

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Loft:
    def __init__(self, number):
        self.rng = random.Random(number)
        self.arrivals = []

    async def watch(self):
        for bird in range(45):
            await asyncio.sleep(self.rng.uniform(0.03, 0.08))
            self.arrivals.append(json.dumps({"ring": bird, "speed": self.rng.random()}))


async def heartbeat(lofts, totals):
    while True:
        await asyncio.sleep(0.25)
        totals.append(sum(len(loft.arrivals) for loft in lofts))


async def main():
    lofts = [Loft(number) for number in range(20)]
    beat = asyncio.create_task(heartbeat(lofts, []))
    for watch in asyncio.as_completed([loft.watch() for loft in lofts]):
        await watch
    beat.cancel()


if __name__ == "__main__":
    asyncio.run(main())
