"""Nothing is wrong: a threaded service takes bursts of requests and is idle between them."""

import functools
import hashlib
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Booth(socketserver.StreamRequestHandler):
    def handle(self):
        name = self.rfile.readline()
        time.sleep(0.01)
        self.wfile.write(hashlib.sha256(name).digest())


class Quay(socketserver.ThreadingTCPServer):
    request_queue_size = 32


def passenger(address, number):
    with socket.create_connection(address) as link:
        link.sendall(b"passenger %d\n" % number)
        return link.recv(64)


def main():
    with Quay(("127.0.0.1", 0), Booth) as server, ThreadPoolExecutor(8) as crowd:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        for size in (6, 8, 3, 8, 5, 7, 8, 4):
            assert all(crowd.map(functools.partial(passenger, server.server_address), range(size)))
            time.sleep(0.3)
        server.shutdown()


if __name__ == "__main__":
    main()
