"""Each page awaits the warehouse once for every item, where one call would fetch them all."""

import asyncio
import json
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": ["hot-spot"], "functions": ["get_stock", "build_page"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


async def get_profile(user):
    await asyncio.sleep(0.015)
    return {"user": user, "basket": list(range(user, user + 8))}


async def get_stock(items):
    await asyncio.sleep(0.012)
    return {item: item % 5 for item in items}


def encode(page):
    return zlib.compress(json.dumps([page] * 400).encode())


async def build_page(user, pool):
    page = await get_profile(user)
    page["stock"] = {}
    for items in [page["basket"]] if FIXED else [[item] for item in page["basket"]]:
        page["stock"].update(await get_stock(items))
    return await asyncio.get_running_loop().run_in_executor(pool, encode, page)


async def main():
    with ThreadPoolExecutor(2) as pool:
        pages = [await build_page(user, pool) for user in range(22)]
    assert all(pages)


asyncio.run(main())
