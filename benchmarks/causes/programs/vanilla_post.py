"""Healthy: an I/O-bound thread pool overlaps its requests to the program's own loopback server."""

import contextlib
import functools
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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
def metrics(gauge):
    stop, readings = threading.Event(), []

    def poll():
        while not stop.wait(0.2):
            readings.append(gauge())

    thread = threading.Thread(target=poll, name="metrics", daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()


class Depot(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            time.sleep(0.02)
            self.wfile.write(line.upper())


@retry(3)
def track_parcels(address, route):
    received = 0
    with socket.create_connection(address, timeout=10) as link, link.makefile("rb") as replies:
        for parcel in range(35):
            link.sendall(b"route %d parcel %d\n" % (route, parcel))
            received += len(replies.readline())
    return received


def main():
    socketserver.ThreadingTCPServer.request_queue_size = 32
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Depot) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.1,))
        thread.start()
        try:
            with metrics(threading.active_count), ThreadPoolExecutor(8) as pool:
                print(sum(pool.map(functools.partial(track_parcels, server.server_address), range(32))))
        finally:
            server.shutdown()
            thread.join()


if __name__ == "__main__":
    main()
