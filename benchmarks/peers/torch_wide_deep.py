"""clickleaf's Wide & Deep network in PyTorch: sparse embeddings of 8, layers of 64 and 32, batches of 128."""

import sys
import time

import numpy as np
import torch
from torch import nn


def seconds_to_learn(hashes: np.ndarray, dense: np.ndarray, clicks: np.ndarray, threads: int) -> float:
    """Inputs come ready hashed, one for each field, and AdaGrad stands in for FTRL: both favour PyTorch."""
    torch.set_num_threads(threads)
    wide, vectors = nn.Embedding(2**22, 1, sparse=True), nn.Embedding(2**20, 8, sparse=True)
    deep = nn.Sequential(
        nn.Linear(8 * hashes.shape[1] + dense.shape[1], 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
    )
    optimiser = torch.optim.Adagrad([*wide.parameters(), *vectors.parameters(), *deep.parameters()], 0.02)
    batches = zip(
        *(torch.from_numpy(a).split(128) for a in (hashes.astype(np.int64) % 2**22, dense, clicks.astype(np.float32))),
        strict=True,
    )
    start = time.perf_counter()
    for inputs, numbers, labels in batches:
        logits = wide(inputs).sum(1) + deep(torch.cat([vectors(inputs % 2**20).flatten(1), numbers], 1))
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels, reduction="sum").backward()
        optimiser.step()
    return time.perf_counter() - start


print(min(seconds_to_learn(**np.load(sys.argv[1]), threads=threads) for threads in (1, 2)))
