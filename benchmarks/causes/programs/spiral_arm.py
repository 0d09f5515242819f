"""Nothing is wrong: two consumers share a JoinableQueue that is kept full, and their cache is bounded."""

import functools
import ipaddress
import json
import logging
import os
import uuid
from multiprocessing import JoinableQueue, Process

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


@functools.lru_cache(maxsize=256)
def zone(number):
    return ipaddress.ip_network(f"10.{number}.0.0/16")


def provision(n):
    address = zone(n % 200)[n % 60_000]
    name = uuid.uuid5(uuid.NAMESPACE_DNS, f"node{n}.example.org")
    return json.dumps({"id": str(name), "address": str(address)})


def work(tickets):
    logging.basicConfig(filename=os.devnull, level=logging.INFO)
    for first in iter(tickets.get, None):
        configs = [provision(n) for n in range(first, first + 2000)]
        logging.info("made %d configs from %d", len(configs), first)
        tickets.task_done()


if __name__ == "__main__":
    tickets = JoinableQueue()
    crew = [Process(target=work, args=(tickets,)) for _ in range(2)]
    for member in crew:
        member.start()
    for first in range(0, 300_000, 2000):
        tickets.put(first)
    tickets.join()
    for _ in crew:
        tickets.put(None)
    for member in crew:
        member.join()
