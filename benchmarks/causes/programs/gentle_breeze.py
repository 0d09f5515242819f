"""Nothing is wrong: a lightly loaded HTTP service whose pool has room to spare."""

import hashlib
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def sign(path):
    return hashlib.pbkdf2_hmac("sha256", path.encode(), b"links", 10_000).hex()


class Links(BaseHTTPRequestHandler):
    def do_GET(self):
        token = self.server.pool.submit(sign, self.path).result()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(token.encode())

    def log_message(self, *args):
        pass


def visitors(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for n in range(45):
        time.sleep(0.03 + n % 5 * 0.01)
        with opener.open(f"http://127.0.0.1:{port}/file/{n}") as reply:
            assert len(reply.read()) == 64


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        pool.submit(sign, "/health").result()
        with ThreadingHTTPServer(("127.0.0.1", 0), Links) as server:
            server.pool = pool
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            visitors(server.server_port)
            server.shutdown()
