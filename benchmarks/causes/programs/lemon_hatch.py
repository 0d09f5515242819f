"""Planted: check_voucher makes a blocking call on the event loop, which holds up every other client."""

import asyncio
import contextlib
import functools
import logging
import logging.handlers
import queue
import sys
import tempfile
import time

EXPECTED = {"kinds": ["blocked-loop"], "functions": ["check_voucher"], "words": [], "has_fix": True}


def retry(attempts):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            for attempt in range(attempts - 1):
                try:
                    return function(*args)
                except OSError:
                    time.sleep(0.05 * 2**attempt)
            return function(*args)

        return wrapper

    return decorate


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


@retry(2)
def check_voucher(code):
    time.sleep(0.04)
    return code % 3 == 0


async def handle_guest(fixed, reader, writer):
    while line := await reader.readline():
        code = int(line)
        valid = await asyncio.to_thread(check_voucher, code) if fixed else check_voucher(code)
        await asyncio.sleep(0.005)
        writer.write(b"%d\n" % valid)
        await writer.drain()
    writer.close()


async def guest(port, number):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    accepted = 0
    for visit in range(9):
        writer.write(b"%d\n" % (number * 9 + visit))
        accepted += int(await reader.readline())
    writer.close()
    await writer.wait_closed()
    return accepted


async def keep_alive(log):
    while True:
        await asyncio.sleep(0.1)
        log.info("alive")


async def run_service(fixed, log):
    pulse = asyncio.create_task(keep_alive(log))
    async with await asyncio.start_server(functools.partial(handle_guest, fixed), "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        counts = await asyncio.gather(*(guest(port, number) for number in range(8)))
    pulse.cancel()
    return sum(counts)


def main(fixed):
    with logging_service() as log:
        print(asyncio.run(run_service(fixed, log)))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
