"""Nothing is wrong: threads overlap their waits for a server on loopback."""

import json
import socket
import socketserver
import time
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Feeds(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            time.sleep(0.04)
            self.wfile.write(json.dumps([f"story {int(line)}.{i}" for i in range(20)]).encode() + b"\n")


def follow(address, topic):
    titles = []
    with socket.create_connection(address) as connection, connection.makefile() as replies:
        for page in range(62):
            connection.sendall(f"{topic * 100 + page}\n".encode())
            titles += json.loads(replies.readline())
    return len(titles)


def accept(server, count):
    for _ in range(count):
        server.handle_request()


def main():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Feeds) as server, ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(follow, server.server_address, topic) for topic in range(5)]
        accept(server, len(futures))
        return sum(future.result() for future in futures)


if __name__ == "__main__":
    main()
