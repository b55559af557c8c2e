"""A log whose signal lies in a list, two vectors and a side table."""

import numpy as np
import pandas as pd

ITEMS, LENGTH = 300, 6


def items():
    world = np.random.default_rng(3)
    return pd.DataFrame(
        {
            "item_id": [f"i{n}" for n in range(ITEMS)],
            "brand": world.choice(["acme", "bolt", "core"], ITEMS),
            "price": world.lognormal(2, 0.5, ITEMS).round(2),
            "looks": list(world.normal(size=(ITEMS, LENGTH)).round(3)),
        }
    )


def visits(rows, seed=0):
    """Without the items' columns."""
    random, table = np.random.default_rng(seed), items()
    item, taste = random.integers(0, ITEMS, rows), random.normal(size=(rows, LENGTH)).round(3)
    recent = [list(random.integers(0, ITEMS, length)) for length in random.integers(0, 7, rows)]
    for row in np.flatnonzero(random.random(rows) < 0.2):
        recent[row].insert(random.integers(0, len(recent[row]) + 1), item[row])
    seen = np.array([own in listed for own, listed in zip(item, recent, strict=True)])
    likeness = (np.stack(table["looks"])[item] * taste).sum(axis=1)
    p = 1 / (1 + np.exp(2 - 2 * seen - 0.3 * likeness - 0.8 * (table["brand"].to_numpy()[item] == "bolt")))
    return pd.DataFrame(
        {
            "click": (random.random(rows) < p).astype(int),
            "item_id": table["item_id"].to_numpy()[item],
            "page": random.choice(["home", "search"], rows),
            "recent": [[f"i{n}" for n in listed] for listed in recent],
            "taste": taste.tolist(),
            "true_p": p,
        }
    )


def joined(frame):
    return frame.merge(items().assign(looks=lambda t: t["looks"].map(np.ndarray.tolist)), on="item_id", how="left")
