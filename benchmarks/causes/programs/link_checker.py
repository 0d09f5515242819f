"""A coroutine makes a blocking call, which stops every other task on the event loop."""

import asyncio
import re
import sys
import time

EXPECTED = {"kinds": ["blocked-loop"], "functions": ["allowed"], "words": [], "has_fix": True}


def allowed(url):
    time.sleep(0.025)
    return not url.endswith("7")


async def fetch(url):
    await asyncio.sleep(0.04)
    return f'<a href="{url}/next">next</a>' * 50


async def visit(url, slots, fixed):
    async with slots:
        permitted = await asyncio.to_thread(allowed, url) if fixed else allowed(url)
        if not permitted:
            return []
        return re.findall(r'href="([^"]+)"', await fetch(url))


async def main(fixed):
    slots = asyncio.Semaphore(12)
    return await asyncio.gather(*(visit(f"/page/{i}", slots, fixed) for i in range(104)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] == ["fixed"]))
