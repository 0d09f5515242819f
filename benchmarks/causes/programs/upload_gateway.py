"""A worker keeps every upload that it has handled, so its memory grows steadily."""

import hashlib
import multiprocessing
import time

import forksafe_prof

EXPECTED = {"kinds": ["memory-growth"], "functions": [], "words": [], "has_fix": False}

RECENT = {}


def receive(number):
    time.sleep(0.007)
    return number.to_bytes(4, "big") * 250_000


def acknowledge(number, body):
    RECENT[number] = body
    return hashlib.sha256(body).hexdigest()


def gateway(connection):
    for number in range(320):
        forksafe_prof.step()
        connection.send(acknowledge(number, receive(number)))
    connection.send(None)


def main():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    worker = context.Process(target=gateway, args=(theirs,))
    worker.start()
    receipts = list(iter(ours.recv, None))
    worker.join()
    return receipts


if __name__ == "__main__":
    main()
