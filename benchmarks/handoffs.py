"""What being armed adds to each batch and step of a PyTorch loop: python -m benchmarks.handoffs"""

import os
import statistics
import subprocess
import sys
import tempfile

# As little work as a loop can do, so that our share is at its largest.
LOOP = """
import time, torch
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
def microseconds():
    began = time.perf_counter()
    for batch in torch.utils.data.DataLoader([1.0] * 2000):
        (weight * batch).sum().backward()
        optimizer.step()
    return (time.perf_counter() - began) / 2000 * 1e6
print(min(microseconds() for _ in range(5)))
"""


def main() -> None:
    times: dict[str, list[float]] = {"0": [], "1": []}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for _ in range(5):
            for switch, values in times.items():
                env = os.environ | {"FSPROF": switch, "FSPROF_DIR": folder}
                values.append(float(subprocess.check_output([sys.executable, "-c", LOOP], env=env)))
    off, armed = map(statistics.median, times.values())
    print(f"per iteration: {off:.1f} us off, {armed:.1f} us armed; {armed - off:+.1f} us, {armed / off:.2f}x")


if __name__ == "__main__":
    main()
