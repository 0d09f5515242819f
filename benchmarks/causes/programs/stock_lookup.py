"""Each of many tasks awaits a slow query, beside a heartbeat."""

import asyncio
import sys

EXPECTED = {"kinds": ["hot-spot"], "functions": ["query_warehouse"], "words": [], "has_fix": True}


async def heartbeat():
    while True:
        await asyncio.sleep(0.2)


async def query_warehouse(fixed):
    await asyncio.sleep(0 if fixed else 0.09)


async def query_prices():
    await asyncio.sleep(0.01)


async def look_up(fixed):
    for _ in range(30):
        await query_prices()
        await query_warehouse(fixed)


async def main(fixed):
    beating = asyncio.create_task(heartbeat())
    await asyncio.gather(*(look_up(fixed) for _ in range(20)))
    beating.cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] == ["fixed"]))
