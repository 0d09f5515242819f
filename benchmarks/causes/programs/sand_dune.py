"""Nothing is wrong: workers read their settings from a manager once for each large task."""

import html
import re
import textwrap
from collections import Counter
from multiprocessing import Manager, Pool

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def draft(n):
    return " ".join(f"Item <{k * n % 97}> ships in {k % 9} days & costs {k % 40}." for k in range(2500))


def index(text):
    return Counter(word.lower() for word in re.findall(r"\w+", text))


def publish(job):
    n, settings = job
    width = settings["width"]
    text = draft(n)
    teaser = textwrap.fill(text[:15_000], width)
    page = re.sub(r"\d+", lambda m: f"<b>{m[0]}</b>", html.escape(text))
    return len(teaser) + len(page), len(index(text))


def section(job):
    first, settings = job
    local = settings.copy()
    return [publish((n, local)) for n in range(first, first + 5)]


if __name__ == "__main__":
    with Manager() as manager, Pool(2) as pool:
        settings = manager.dict(width=72)
        site = pool.map(section, [(n, settings) for n in range(0, 220, 5)], chunksize=1)
    assert len(site) == 44
