"""The same signing key is derived again for every message, inside one library call."""

import base64
import functools
import hashlib
import hmac
import json
import sys

EXPECTED = {"kinds": ["hot-spot"], "functions": ["credentials"], "words": [], "has_fix": True}


def credentials(tenant):
    return hashlib.pbkdf2_hmac("sha256", b"example passphrase", tenant.encode(), 30_000)


def payload(number):
    lines = [{"sku": f"A{number}-{i}", "quantity": i % 5} for i in range(200)]
    return json.dumps({"event": number, "lines": lines}).encode()


def envelope(key, body):
    return hmac.digest(key, body, "sha256") + base64.b64encode(body)


def main(fixed):
    lookup = functools.cache(credentials) if fixed else credentials
    sent = 0
    for number in range(280):
        sent += len(envelope(lookup(f"tenant-{number % 3}"), payload(number)))
    return sent


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
