"""Healthy: an asyncio pipeline whose three stages take the same time and all overlap."""

import asyncio
import json
import zlib

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}

DELAY = 0.015


async def collect(out):
    for number in range(190):
        await asyncio.sleep(DELAY)
        await out.put({"gauge": number, "levels": [number * n % 90 for n in range(50)]})
    await out.put(None)


async def calibrate(source, out):
    while (reading := await source.get()) is not None:
        await asyncio.sleep(DELAY)
        await out.put(json.dumps(reading | {"peak": max(reading["levels"])}).encode())
    await out.put(None)


async def publish(source):
    sent = 0
    while (body := await source.get()) is not None:
        await asyncio.sleep(DELAY)
        sent += len(zlib.compress(body))
    return sent


async def main():
    raw, ready = asyncio.Queue(10), asyncio.Queue(10)
    *_, sent = await asyncio.gather(collect(raw), calibrate(raw, ready), publish(ready))
    print(sent)


if __name__ == "__main__":
    asyncio.run(main())
