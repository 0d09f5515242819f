"""Nothing is wrong: a lightly loaded service whose process pool has room to spare."""

import asyncio
import functools
import multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def assay(sample):
    return sum(i * sample % 7 for i in range(100_000))


async def handle(pool, reader, writer):
    sample = int(await reader.readline())
    fineness = await asyncio.get_running_loop().run_in_executor(pool, assay, sample)
    writer.write(b"%d\n" % fineness)
    writer.close()


async def customer(address, sample):
    await asyncio.sleep(sample * 0.06)
    reader, writer = await asyncio.open_connection(*address)
    writer.write(b"%d\n" % sample)
    assert await reader.read()
    writer.close()


async def main():
    with ProcessPoolExecutor(2, mp_context=mp.get_context("forkserver")) as pool:
        async with await asyncio.start_server(functools.partial(handle, pool), "127.0.0.1", 0) as server:
            address = server.sockets[0].getsockname()
            await asyncio.gather(*(customer(address, sample) for sample in range(45)))


if __name__ == "__main__":
    asyncio.run(main())
