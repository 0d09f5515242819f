"""The PyTorch storms. Only their programs, in `stress.job`, import torch."""
