"""Training with non-persistent DataLoader workers; one transform is slow."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


def normalize(x):
    return (x - x.mean()) / (x.std() + 1e-6)


def slow_denoise(x):  # the planted bottleneck: a 5x5 median filter written in Python
    rows = x[0].tolist()
    n = len(rows)
    out = [
        [
            sorted(v for r in rows[max(0, i - 2) : i + 3] for v in r[max(0, j - 2) : j + 3])[4]
            for j in range(n)
        ]
        for i in range(n)
    ]
    return torch.tensor(out).unsqueeze(0)


def fast_denoise(x):  # the same filter in torch's operators; the padding sorts last
    padded = nn.functional.pad(x, (2, 2, 2, 2), value=torch.inf)
    return padded.unfold(1, 5, 1).unfold(2, 5, 1).flatten(3).kthvalue(5).values


def flip(x):
    return x.flip(-1)


class Images(Dataset):
    def __init__(self, denoise):
        self.denoise = denoise

    def __len__(self):
        return 128

    def __getitem__(self, i):
        x = torch.rand(1, 32, 32, generator=torch.Generator().manual_seed(i))
        for transform in (normalize, self.denoise, flip):
            x = transform(x)
        return x, i % 10


def main():
    ap = argparse.ArgumentParser()
    ap.add_argument("--seconds", type=float, default=3)
    ap.add_argument("--fixed", action="store_true", help="use fast_denoise")
    args = ap.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10))
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Images(fast_denoise if args.fixed else slow_denoise), batch_size=16, num_workers=2)
    steps = epochs = 0
    checksum = None
    end = time.monotonic() + args.seconds
    while checksum is None or time.monotonic() < end:
        for x, y in loader:
            opt.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            opt.step()
            steps += 1
        epochs += 1
        if checksum is None:  # after epoch 1, so that it does not depend on speed
            checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
    print(f"steps={steps} epochs={epochs} checksum={checksum:.6f}")


if __name__ == "__main__":
    main()
