"""Every sign-up is looked for in a long list, where a set would do."""

import json
import sys

EXPECTED = {"kinds": ["hot-spot"], "functions": ["is_known"], "words": [], "has_fix": True}


def parse(line):
    name, address, country = line.split(";")
    return {"name": name.title(), "address": address.strip().lower(), "country": country}


def is_known(address, members):
    return address in members


def greeting(person):
    return json.dumps({"to": person["address"], "subject": f"Welcome, {person['name']}"})


def main(fixed):
    members = [f"user{i:06}@example.org" for i in range(10_000)]
    if fixed:
        members = set(members)
    outbox = []
    for i in range(20_000):
        person = parse(f"user {i}; User{i * 7:06}@example.org ;NL")
        if not is_known(person["address"], members):
            outbox.append(greeting(person))
    return outbox


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
