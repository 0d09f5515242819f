"""Healthy: a lightly loaded asyncio service sends its blocking call to a thread and is mostly idle."""

import asyncio
import contextlib
import json
import logging
import logging.handlers
import queue
import tempfile
import time

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


@contextlib.contextmanager
def logging_service():
    records = queue.Queue()
    log = logging.getLogger("kitchen")
    log.setLevel(logging.INFO)
    log.addHandler(logging.handlers.QueueHandler(records))
    with tempfile.TemporaryFile("w") as sink:
        listener = logging.handlers.QueueListener(records, logging.StreamHandler(sink))
        listener.start()
        try:
            yield log
        finally:
            listener.stop()


def print_receipt(order):
    time.sleep(0.01)
    return json.dumps({"order": order, "price": order % 5 + 2}).encode() + b"\n"


async def serve_customer(reader, writer):
    writer.write(await asyncio.to_thread(print_receipt, int(await reader.readline())))
    await writer.drain()
    writer.close()


async def customer(port, order):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"%d\n" % order)
    receipt = json.loads(await reader.readline())
    writer.close()
    await writer.wait_closed()
    return receipt["price"]


async def open_booth(log):
    visits = []
    async with await asyncio.start_server(serve_customer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with asyncio.TaskGroup() as group:
            for order in range(60):
                visits.append(group.create_task(customer(port, order)))
                log.info("customer %d", order)
                await asyncio.sleep(0.05)
    return sum(visit.result() for visit in visits)


def main():
    with logging_service() as log:
        print(asyncio.run(open_booth(log)))


if __name__ == "__main__":
    main()
