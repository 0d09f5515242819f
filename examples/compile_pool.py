"""torch.compile with inductor's SubprocPool doing real work on a CPU-only machine.

On CPU, inductor builds C++ from a thread pool and never starts the process pool.
--mode fx   : TORCHINDUCTOR_FX_COMPILE_MODE=SUBPROCESS, inductor itself sends graphs to a SubprocPool
--mode pool : submit real C++ builds to AsyncCompile.process_pool(), the pool Triton would use
--mode plain: stock CPU behaviour, no pool
"""

import argparse
import os
import time


def main():
    ap = argparse.ArgumentParser()
    ap.add_argument("--seconds", type=float, default=2)
    ap.add_argument("--mode", choices=["fx", "pool", "plain"], default="pool")
    args = ap.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    os.environ.setdefault("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")
    os.environ.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
    if args.mode == "fx":
        os.environ["TORCHINDUCTOR_FX_COMPILE_MODE"] = "SUBPROCESS"
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)
    jobs = []
    if args.mode == "pool":
        from torch._inductor.async_compile import AsyncCompile

        pool = AsyncCompile.process_pool()
        # The job must be importable in the worker and return something picklable.
        build = "from torch._inductor.codecache import CppCodeCache as C; C.load(src)"
        for i in range(4):
            src = f'extern "C" long k{i}() {{ return {time.time_ns()}; }}'  # never a cache hit
            jobs.append(pool.submit(exec, build, {"src": src}))
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    compiled = torch.compile(model)
    x = torch.randn(2048, 128)

    def step():
        opt.zero_grad()
        loss = compiled(x).square().mean()
        loss.backward()
        opt.step()
        return loss.item()

    t0 = time.monotonic()
    checksum = step()
    for job in jobs:
        job.result(timeout=200)
    first = time.monotonic() - t0
    steps, end = 1, time.monotonic() + args.seconds
    while time.monotonic() < end:
        step()
        steps += 1
    print(f"steps={steps} pool_jobs={len(jobs)} first_step_s={first:.1f} checksum={checksum:.6f}")


if __name__ == "__main__":
    main()
