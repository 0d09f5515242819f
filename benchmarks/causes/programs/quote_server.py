"""A request handler computes for a long time on the event loop, so other clients wait."""

import asyncio
import functools
import json
import sys

EXPECTED = {"kinds": ["blocked-loop"], "functions": ["premium"], "words": [], "has_fix": True}


def premium(age):
    total = 0.0
    for day in range(420_000):
        total += (age + day % 365) * 0.00001 / (1 + day * 0.0001)
    return total


async def handle(rate, reader, writer):
    while line := await reader.readline():
        request = json.loads(line)
        await asyncio.sleep(0.005)
        answer = rate(request["age"]) if request["quote"] else "ok"
        writer.write(json.dumps(answer).encode() + b"\n")
        await writer.drain()
    writer.close()


async def customer(port, number):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for i in range(25):
        writer.write(json.dumps({"age": 30 + number % 2, "quote": (i + number) % 5 == 0}).encode() + b"\n")
        await reader.readline()
        await asyncio.sleep(0.005)
    writer.close()
    await writer.wait_closed()


async def main(fixed):
    rate = functools.cache(premium) if fixed else premium
    async with await asyncio.start_server(functools.partial(handle, rate), "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        await asyncio.gather(*(customer(port, number) for number in range(8)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] == ["fixed"]))
