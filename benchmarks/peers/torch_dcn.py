"""DCNv2 (Wang et al., 2021) in PyTorch. `python torch_dcn.py TRAIN TEST THREADS` prints its loss and its loop's time.

Ids seen under 10 times are pooled, and numbers are binned. Embeddings of 8 feed two full cross layers beside a 128-64
ReLU network. It makes one pass in batches of 1,024, with rates that fall to zero over the second half.
"""

import json
import sys
import time

import numpy as np
import polars as pl
import torch
from torch import nn

BATCH, WIDTH, LEAST_ROWS, BINS = 1024, 8, 10, 32


def coded(train: pl.DataFrame, test: pl.DataFrame) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Each value as its row of one table of embeddings, and how many rows that has."""
    columns, size = [], 0
    for name in train.drop("click", "true_p").columns:
        both = pl.concat([train[name], test[name]])
        if both.dtype == pl.String:
            frequent = train[name].value_counts().filter(pl.col("count") >= LEAST_ROWS)[name].sort()
            codes = both.replace_strict(frequent, pl.int_range(1, len(frequent) + 1, eager=True), default=0).to_numpy()
        else:
            edges = np.unique(np.quantile(train[name].to_numpy(), np.arange(1, BINS) / BINS))
            codes = np.searchsorted(edges, both.to_numpy())
        columns.append(codes + size)
        size += int(codes.max()) + 1
    table = torch.from_numpy(np.stack(columns, axis=1))
    return table[: len(train)], table[len(train) :], size


class Dcn(nn.Module):
    def __init__(self, size: int, fields: int, level: float) -> None:
        super().__init__()
        inputs = fields * WIDTH
        self.vectors = nn.Embedding(size, WIDTH, sparse=True)
        self.crosses = nn.ModuleList(nn.Linear(inputs, inputs) for _ in range(2))
        self.deep = nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.output = nn.Linear(inputs + 64, 1)
        nn.init.normal_(self.vectors.weight, std=0.01)
        nn.init.constant_(self.output.bias, level)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        crossed = first = self.vectors(codes).flatten(1)
        for layer in self.crosses:
            crossed = first * layer(crossed) + crossed
        return self.output(torch.cat([crossed, self.deep(first)], 1))[:, 0]


def learn(model: Dcn, codes: torch.Tensor, labels: torch.Tensor) -> None:
    dense = [weights for name, weights in model.named_parameters() if not name.startswith("vectors")]
    optimisers = {
        torch.optim.Adagrad(model.vectors.parameters(), initial_accumulator_value=1.0): 0.1,
        torch.optim.Adam(dense, fused=True): 0.002,
    }
    batches = list(zip(codes.split(BATCH), labels.split(BATCH), strict=True))
    for step, (inputs, clicks) in enumerate(batches):
        model.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(inputs), clicks, reduction="sum").backward()
        for optimiser, rate in optimisers.items():
            optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / len(batches)))
            optimiser.step()


def main(train_path: str, test_path: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    frames = pl.read_parquet(train_path), pl.read_parquet(test_path)
    train, test, size = coded(*frames)
    labels, test_labels = (torch.from_numpy(frame["click"].to_numpy().astype(np.float32)) for frame in frames)
    model = Dcn(size, train.shape[1], float(torch.logit(labels.mean())))
    start = time.perf_counter()
    learn(model, train, labels)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        logits = torch.cat([model(codes) for codes in test.split(16 * BATCH)])
    loss = nn.functional.binary_cross_entropy_with_logits(logits.double(), test_labels.double())
    print(json.dumps({"log_loss": float(loss), "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
