"""The job whose samples are replayed: a worker with mixed tasks, and a parent that waits for its results."""

import ast
import csv
import decimal
import difflib
import email.message
import email.policy
import fractions
import html.parser
import inspect
import io
import json
import multiprocessing
import pickle
import pprint
import queue
import random
import re
import statistics
import sys
import textwrap
import time
import tokenize
import xml.dom.minidom

SOURCES = [inspect.getsource(function) for function in (textwrap.TextWrapper, csv.Sniffer, queue.Queue)]


def document(chance, depth=4):
    if not depth:
        return chance.choice([chance.random(), f"word {chance.randrange(1000)}", None, chance.randrange(99)])
    if chance.random() < 0.5:
        return [document(chance, depth - 1) for _ in range(chance.randrange(2, 7))]
    return {f"key{number}": document(chance, depth - 1) for number in range(chance.randrange(2, 7))}


def parse_source(chance):
    source = chance.choice(SOURCES)
    return len(ast.unparse(ast.parse(source))) + len(
        list(tokenize.generate_tokens(io.StringIO(source).readline))
    )


def match_patterns(chance):
    words = "|".join(f"(?:{chance.randrange(10**6)}[a-f]+(x|y\\d{{1,3}})*)" for _ in range(40))
    return len(re.findall(f"({words}|self\\.\\w+)", chance.choice(SOURCES)))


def convert_documents(chance):
    value = document(chance)
    return len(pprint.pformat(json.loads(json.dumps(value, indent=2)))) + len(pickle.dumps(value))


def compare_texts(chance):
    lines = chance.choice(SOURCES).splitlines()[:150]
    edited = [line.replace("e", "a", 1) if chance.random() < 0.2 else line for line in lines]
    return len(list(difflib.ndiff(lines, edited)))


def add_up(chance):
    prices = [decimal.Decimal(chance.randrange(10**6)) / 100 for _ in range(500)]
    shares = [fractions.Fraction(chance.randrange(1, 50), chance.randrange(1, 50)) for _ in range(500)]
    return int(statistics.variance(prices)) + int(sum(shares))


def render_pages(chance):
    rows = "".join(
        f'<tr id="r{n}"><td class="a">{chance.random()}</td><td>&amp;</td></tr>' for n in range(60)
    )
    page = xml.dom.minidom.parseString(f"<table>{rows}</table>").toprettyxml()
    html.parser.HTMLParser().feed(page)
    return len(textwrap.fill(page))


def send_mail(chance):
    message = email.message.EmailMessage()
    message["To"] = ", ".join(f"Name {n} <user{chance.randrange(99)}@example.org>" for n in range(8))
    message["Subject"] = "Résumé " * 12
    message.set_content(chance.choice(SOURCES))
    return len(email.message_from_bytes(message.as_bytes(), policy=email.policy.default)["To"].addresses)


def fetch(chance):
    time.sleep(chance.uniform(0.002, 0.02))
    try:
        return queue.Queue().get(timeout=chance.uniform(0.001, 0.01))
    except queue.Empty:
        return 0


TASKS = [
    parse_source,
    match_patterns,
    convert_documents,
    compare_texts,
    add_up,
    render_pages,
    send_mail,
    fetch,
]


def work(results, seconds):
    chance, end = random.Random(0), time.monotonic() + seconds
    while time.monotonic() < end:
        task, total, turn_end = chance.choice(TASKS), 0, time.monotonic() + 0.15
        while time.monotonic() < turn_end:
            total += task(chance)
        results.send(total)
    results.send(None)


def store(total):
    return convert_documents(random.Random(total))


def main():
    ours, theirs = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(target=work, args=(theirs, float(sys.argv[1])))
    worker.start()
    while (total := ours.recv()) is not None:
        store(total)
    worker.join()


if __name__ == "__main__":
    main()
