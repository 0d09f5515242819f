"""Nothing is wrong: a lightly loaded service has a process pool with room to spare."""

import multiprocessing
import socket
import threading
import time
import zlib
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def draw(user):
    pixels = bytes((x * y + user) % 256 for x in range(300) for y in range(300))
    return zlib.crc32(zlib.compress(pixels, 1))


def visitors(port):
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile() as replies:
        for user in range(44):
            time.sleep(0.05)
            connection.sendall(f"{user}\n".encode())
            replies.readline()


def main():
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as server, ProcessPoolExecutor(2, context) as pool:
        traffic = threading.Thread(target=visitors, args=(server.getsockname()[1],))
        traffic.start()
        connection, _ = server.accept()
        with connection, connection.makefile() as requests:
            for line in requests:
                connection.sendall(f"{pool.submit(draw, int(line)).result()}\n".encode())
        traffic.join()


if __name__ == "__main__":
    main()
