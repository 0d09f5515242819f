"""2-rank gloo DDP; rank 1 is a straggler.
GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29641 ddp_straggler.py
torchrun's store listens on every interface: run this in a network namespace that has only loopback.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn


def read_shard(rank):
    time.sleep(0.020 if rank == 1 else 0.001)  # the planted straggler
    return torch.randn(32, 256)


def main():
    ap = argparse.ArgumentParser()
    ap.add_argument("--seconds", type=float, default=3)
    args = ap.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
    )
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    steps, checksum, end = 0, None, time.monotonic() + args.seconds
    while True:
        for _ in range(10):
            opt.zero_grad()
            model(read_shard(rank)).square().mean().backward()
            opt.step()
            steps += 1
        if checksum is None:
            checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
        stop = torch.tensor(int(time.monotonic() >= end))
        dist.broadcast(stop, 0)
        if stop:
            break
    print(f"rank={rank} steps={steps} checksum={checksum:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
