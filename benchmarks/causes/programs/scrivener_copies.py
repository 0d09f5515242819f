"""The register is synced to disk after every line. The length of the run depends on the disk."""

import json
import os
import sys
import tempfile

EXPECTED = {"kinds": ["hot-spot"], "functions": ["append"], "words": ["disk", "fsync"], "has_fix": True}


class Register:
    def __init__(self, file, batched):
        self.file, self.batched = file, batched

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        self.file.flush()
        os.fsync(self.file.fileno())

    def append(self, line):
        self.file.write(line)
        if not self.batched:
            self.file.flush()
            os.fsync(self.file.fileno())


def engross(deed):
    return json.dumps({"deed": deed, "seal": sum(i * deed % 9 for i in range(200))}) + "\n"


def main(fixed):
    with tempfile.TemporaryFile("w", dir="/var/tmp") as file, Register(file, fixed) as register:
        for deed in range(8000):
            register.append(engross(deed))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
