"""Most of the run is a wait for gzip at its highest level."""

import hashlib
import random
import subprocess
import sys

EXPECTED = {"kinds": ["hot-spot"], "functions": ["dispatch"], "words": ["gzip"], "has_fix": True}


def render(plate):
    shades = bytes(b"abcd"[i % 4] for i in range(256))
    return random.Random(plate).randbytes(400_000).translate(shades)


def stamp(image):
    return hashlib.sha256(image).hexdigest()


def dispatch(image, level):
    return subprocess.run(["gzip", level, "-c"], input=image, capture_output=True, check=True).stdout


def main(fixed):
    manifest = {}
    for plate in range(7):
        image = render(plate)
        manifest[stamp(image)] = len(dispatch(image, "-1" if fixed else "-9"))
    assert len(manifest) == 7


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
