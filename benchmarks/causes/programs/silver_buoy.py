"""Planted: a pure-Python background thread holds the GIL, so every socket round trip waits for it."""

import multiprocessing as mp
import socket
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

EXPECTED = {"kinds": ["gil-contention"], "functions": ["tide_table"], "words": [], "has_fix": True}


def tide_table(finished):
    level, rounds = 0.3, 0
    while not finished.is_set():
        for minute in range(300_000):
            level = (level * 1.0007 + minute % 7) % 11.0
        rounds += 1
    return rounds


def beacon(connection):
    with connection:
        while data := connection.recv(64):
            connection.sendall(data.upper())


def survey(connection, count):
    heard = 0
    for number in range(count):
        connection.sendall(b"mark %d" % number)
        heard += len(connection.recv(64))
        threading.Event().wait(0.001)
    return heard


def configure(event):
    global FINISHED
    FINISHED = event


def forecast():
    return tide_table(FINISHED)


def main():
    if sys.argv[1:] == ["fixed"]:
        context = mp.get_context("fork")
        finished = context.Event()
        background = ProcessPoolExecutor(1, context, configure, (finished,))
    else:
        finished = threading.Event()
        background = ThreadPoolExecutor(1, "forecast", configure, (finished,))
    with background:
        table = background.submit(forecast)
        ours, theirs = socket.socketpair()
        responder = threading.Thread(target=beacon, args=(theirs,))
        responder.start()
        with ours:
            heard = survey(ours, 260)
        finished.set()
        responder.join()
        print(heard, table.result())


if __name__ == "__main__":
    main()
