"""Planted: a stream server's handler calls a synchronous client that sleeps on the event loop."""

import asyncio
import json
import sys
import time

EXPECTED = {"kinds": ["blocked-loop"], "functions": ["seat_map"], "words": [], "has_fix": True}


class Reservations:
    def seat_map(self, train):
        time.sleep(0.06)  # stands for a synchronous database driver
        return [seat for seat in range(80) if (seat + train) % 3]


class Desk:
    def __init__(self, fixed):
        self.fixed = fixed
        self.reservations = Reservations()

    async def serve(self, reader, writer):
        async for line in reader:
            train = int(line)
            if self.fixed:
                seats = await asyncio.to_thread(self.reservations.seat_map, train)
            else:
                seats = self.reservations.seat_map(train)
            writer.write(json.dumps(seats).encode() + b"\n")
            await writer.drain()
        writer.close()


async def passenger(port, number):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    free = 0
    for leg in range(8):
        writer.write(b"%d\n" % (number * 10 + leg))
        free += len(json.loads(await reader.readline()))
        await asyncio.sleep(0.01)
    writer.close()
    await writer.wait_closed()
    return free


async def main():
    desk = Desk(sys.argv[1:] == ["fixed"])
    async with await asyncio.start_server(desk.serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(passenger(port, n)) for n in range(6)]
    print(sum(task.result() for task in tasks))


if __name__ == "__main__":
    asyncio.run(main())
