"""Nothing is wrong: an asyncio service with light traffic hands its CPU work to an executor."""

import asyncio
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


async def client(port, number):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for n in range(30):
        await asyncio.sleep(0.06 + (n + number) % 4 * 0.012)
        writer.write(json.dumps({"client": number, "note": n}).encode() + b"\n")
        assert int(await reader.readline()) > 0
    writer.close()
    await writer.wait_closed()


async def main():
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(2) as pool:

        async def serve(reader, writer):
            async for line in reader:
                packed = await loop.run_in_executor(pool, zlib.compress, line * 4000)
                writer.write(b"%d\n" % len(packed))
                await writer.drain()
            writer.close()

        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            await asyncio.gather(*(client(port, n) for n in range(4)))


asyncio.run(main())
