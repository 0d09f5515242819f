"""Time and memory of `fsprof report` on a large trace: python -m benchmarks.report [--megabytes 20]

The trace is made up: 64 ranks with steps, sampled stacks and operators, one of them late.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, LATE_RANK, STEP_US = 64, 41, 40_000
SLICE = '{{"ph":"X","cat":"{}","name":"{}","pid":{},"tid":{},"ts":{}.000,"dur":{}.000,"args":{{{}}}}},\n'


def step(rank: int, number: int) -> str:
    pid, start = 1000 + rank, number * STEP_US
    read = 20_000 if rank == LATE_RANK else 2_000

    def sample(name: str, file: str, at: int, length: int) -> str:
        args = f'"file":"{file}","line":1,"cpu_start_us":0,"cpu_us":0'
        return SLICE.format("python_sample", name, pid, 1, start + at, length, args)

    events = [SLICE.format("user_annotation", f"ProfilerStep#{number}", pid, 2, start, STEP_US, "")]
    events.append(sample("read_shard", "/job/train.py", 0, read))
    events += (
        sample(f"layer{depth}", "/job/model.py", read + depth, 5000 - 2 * depth) for depth in range(20)
    )
    events.append(sample("all_reduce", "torch/distributed/distributed_c10d.py", read + 5000, 35_000 - read))
    events += (
        SLICE.format("cpu_op", f"aten::op{n}", pid, 3, start + read + 100 * n, 90, "") for n in range(20)
    )
    return "".join(events)


def write_trace(path: Path, size: int) -> int:
    steps = max(size // len(step(RANKS, 1000)) // RANKS, 10)
    with open(path, "w") as file:
        file.write("[\n")
        for rank in range(RANKS):
            file.writelines(step(rank, number) for number in range(steps))
        names = ({"ph": "M", "name": "process_name", "pid": 1000 + rank} for rank in range(RANKS))
        file.write(json.dumps([e | {"args": {"name": f"rank {e['pid'] - 1000}"}} for e in names])[1:])
    return steps * RANKS * step(0, 0).count("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    print("| Trace | Events | Time | CPU time | Peak memory | First finding |\n|---|---|---|---|---|---|")
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            events = write_trace(path, megabytes * 10**6)
            began = time.monotonic()
            argv = [sys.executable, "-m", "forksafe_prof", "report", "--json", path]
            with subprocess.Popen(argv, stdout=subprocess.PIPE) as child:
                report = json.load(child.stdout)
                usage = os.wait4(child.pid, 0)[2]
            print(
                f"| {path.stat().st_size / 1e6:.0f} MB | {events:,} | {time.monotonic() - began:.1f} s "
                f"| {usage.ru_utime + usage.ru_stime:.1f} s | {usage.ru_maxrss * 1024 / 1e6:.0f} MB "
                f"| {report['findings'][0]['title']} |"
            )


if __name__ == "__main__":
    main()
