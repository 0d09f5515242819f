"""Planted: a client awaits a slow loopback service once per booking, one after another."""

import asyncio
import json
import multiprocessing as mp
import socketserver
import sys
import time

EXPECTED = {"kinds": ["hot-spot"], "functions": ["quote_fare", "handle"], "words": [], "has_fix": True}


class Office(socketserver.StreamRequestHandler):
    def handle(self):
        request = json.loads(self.rfile.readline())
        time.sleep(0.07)
        self.wfile.write(json.dumps({"fare": 12 + 3 * request["length"]}).encode() + b"\n")


class OfficeServer(socketserver.ThreadingTCPServer):
    request_queue_size = 64
    daemon_threads = True


def run_office(pipe, requests):
    with OfficeServer(("127.0.0.1", 0), Office) as server:
        pipe.send(server.server_address[1])
        for _ in range(requests):
            server.handle_request()
        pipe.recv()


async def quote_fare(port, booking):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(json.dumps(booking).encode() + b"\n")
    reply = await reader.readline()
    writer.close()
    await writer.wait_closed()
    return json.loads(reply)["fare"]


async def reserve_lane(booking):
    await asyncio.sleep(0.002)
    return booking["id"] % 6


async def book(port, booking):
    lane = await reserve_lane(booking)
    return lane, await quote_fare(port, booking)


async def sailing(port, bookings):
    if sys.argv[1:] == ["fixed"]:
        return await asyncio.gather(*(book(port, booking) for booking in bookings))
    return [await book(port, booking) for booking in bookings]


def main():
    bookings = [{"id": n, "length": 3 + n % 9} for n in range(40)]
    context = mp.get_context("fork")
    ours, theirs = context.Pipe()
    office = context.Process(target=run_office, args=(theirs, len(bookings)), daemon=True)
    office.start()
    tickets = asyncio.run(sailing(ours.recv(), bookings))
    ours.send("close")
    office.join()
    print(sum(fare for _, fare in tickets))


if __name__ == "__main__":
    main()
