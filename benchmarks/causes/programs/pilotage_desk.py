"""A handler makes a blocking call on the event loop, so all other requests wait."""

import asyncio
import sys
import time

EXPECTED = {"kinds": ["blocked-loop"], "functions": ["tide_at", "handle"], "words": [], "has_fix": True}


def tide_at(berth):
    time.sleep(0.025)
    return berth % 6


class Desk:
    def __init__(self, offload):
        self.offload = offload

    async def handle(self, reader, writer):
        async for line in reader:
            await asyncio.sleep(0.005)
            berth = int(line)
            depth = await asyncio.to_thread(tide_at, berth) if self.offload else tide_at(berth)
            writer.write(b"%d\n" % depth)
        writer.close()


async def vessel(address):
    reader, writer = await asyncio.open_connection(*address)
    for berth in range(18):
        writer.write(b"%d\n" % berth)
        assert await reader.readline()
    writer.write_eof()
    await reader.read()
    writer.close()


async def main(fixed):
    async with await asyncio.start_server(Desk(fixed).handle, "127.0.0.1", 0) as server:
        address = server.sockets[0].getsockname()
        await asyncio.gather(*(vessel(address) for _ in range(6)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] == ["fixed"]))
