"""Healthy: a lightly loaded asyncio service whose process pool has room to spare."""

import asyncio
import hashlib
import multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor
from functools import partial

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def gate_code(name):
    return hashlib.pbkdf2_hmac("sha256", name, b"pontoon", 30_000).hex()[:6]


async def reception(pool, reader, writer):
    name = await reader.readline()
    code = await asyncio.get_running_loop().run_in_executor(pool, gate_code, name)
    writer.write(code.encode())
    writer.close()
    await writer.wait_closed()


async def visitor(port, number):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"yacht %d\n" % number)
    code = await reader.read()
    writer.close()
    await writer.wait_closed()
    return code


async def main():
    with ProcessPoolExecutor(2, mp.get_context("forkserver")) as pool:
        async with await asyncio.start_server(partial(reception, pool), "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            visits = []
            for number in range(36):
                visits.append(asyncio.create_task(visitor(port, number)))
                await asyncio.sleep(0.09)
            print(len(set(await asyncio.gather(*visits))))


if __name__ == "__main__":
    asyncio.run(main())
