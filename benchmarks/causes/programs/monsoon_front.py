"""Threads hold the price book's lock while they call the rates service."""

import json
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EXPECTED = {"kinds": ["lock-contention"], "functions": ["quote", "fetch_rate"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


class Rates(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.02)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"rate": 1.25}')

    def log_message(self, *args):
        pass


class PriceBook:
    def __init__(self, port):
        self.url, self.lock, self.prices = f"http://127.0.0.1:{port}/", threading.Lock(), {}
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch_rate(self, sku):
        with self.opener.open(self.url + str(sku)) as reply:
            return json.load(reply)["rate"]

    def quote(self, item):
        rate = self.fetch_rate(item["sku"]) if FIXED else None
        with self.lock:
            self.prices[item["sku"]] = item["cost"] * (rate or self.fetch_rate(item["sku"]))


if __name__ == "__main__":
    catalogue = json.loads(json.dumps([{"sku": n, "cost": n % 70} for n in range(100_000)]))
    with ThreadingHTTPServer(("127.0.0.1", 0), Rates) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        book = PriceBook(server.server_port)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(book.quote, catalogue[:110]))
        server.shutdown()
    assert len(book.prices) == 110
