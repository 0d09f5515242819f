"""The last of three threads in a pipeline asks a slow service about the same few postcodes."""

import functools
import json
import queue
import sys
import threading
import time

EXPECTED = {"kinds": ["slow-stage"], "functions": ["label", "locate"], "words": [], "has_fix": True}


def receive(outbox):
    for number in range(220):
        time.sleep(0.002)
        outbox.put(json.dumps({"number": number, "postcode": 1000 + number % 12, "cents": [450, 1200]}))
    outbox.put(None)


def price(inbox, outbox):
    while (text := inbox.get()) is not None:
        order = json.loads(text)
        time.sleep(0.001)
        outbox.put({**order, "total": sum(order["cents"])})
    outbox.put(None)


def locate(postcode):
    time.sleep(0.012)
    return f"zone {postcode % 4}"


def label(inbox, fixed):
    zone_of = functools.cache(locate) if fixed else locate
    labels = []
    while (order := inbox.get()) is not None:
        labels.append(f"{order['number']} {zone_of(order['postcode'])}")


def main(fixed):
    new, priced = queue.Queue(8), queue.Queue(8)
    stages = [
        threading.Thread(target=receive, args=(new,)),
        threading.Thread(target=price, args=(new, priced)),
        threading.Thread(target=label, args=(priced, fixed)),
    ]
    for stage in stages:
        stage.start()
    for stage in stages:
        stage.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
