"""Planted: one step of a log importer checks for duplicates by scanning a list."""

import json
import logging
import random
import re
import sys
from dataclasses import dataclass

EXPECTED = {"kinds": ["hot-spot"], "functions": ["admit"], "words": [], "has_fix": True}

log = logging.getLogger("importer")
LINE = re.compile(r"(?P<box>[A-Z]{4}\d{7}) (?P<gate>\d+) (?P<extra>\{.*\})")


@dataclass
class Movement:
    box: str
    gate: int
    weight: int


def gate_lines(count):
    rng = random.Random(1)
    for _ in range(count):
        extra = json.dumps({"weight": rng.randrange(2000, 30000)})
        yield f"MSKU{rng.randrange(200_000):07d} {rng.randrange(9)} {extra}"


def parse(lines):
    for line in lines:
        if match := LINE.match(line):
            yield Movement(match["box"], int(match["gate"]), json.loads(match["extra"])["weight"])


class Register:
    def __init__(self, fixed):
        self.known = set() if fixed else []
        self.remember = self.known.add if fixed else self.known.append
        self.weight = 0

    def admit(self, movement):
        if movement.box in self.known:
            return
        self.remember(movement.box)
        self.weight += movement.weight


def main():
    logging.basicConfig(level=logging.INFO)
    register = Register(sys.argv[1:] == ["fixed"])
    for movement in parse(gate_lines(22_000)):
        register.admit(movement)
    log.info("%d boxes, %d kg", len(register.known), register.weight)


if __name__ == "__main__":
    main()
