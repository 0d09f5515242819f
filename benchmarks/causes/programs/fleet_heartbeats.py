"""Nothing is wrong: hundreds of tasks share an event loop that is never held for long."""

import asyncio
import json
import random
import statistics

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


async def poll(vehicle, rng):
    await asyncio.sleep(rng.uniform(0.08, 0.14))
    return json.dumps({"vehicle": vehicle, "speed": rng.randrange(120)})


def note(speeds, message):
    status = json.loads(message)
    speeds[status["vehicle"]] = status["speed"]


async def track(vehicle, speeds):
    rng = random.Random(vehicle)
    for _ in range(22):
        note(speeds, await poll(vehicle, rng))


async def main():
    speeds = {}
    await asyncio.gather(*(track(vehicle, speeds) for vehicle in range(250)))
    return statistics.mean(speeds.values())


if __name__ == "__main__":
    asyncio.run(main())
