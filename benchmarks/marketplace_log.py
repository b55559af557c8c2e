"""A large simulated log of a shop's listings: `python marketplace_log.py ROWS SEED OUT.parquet`.

Its truth has no sum over pairs. Shoppers like what lies near their taste, a random network mixes that with the page,
numbers act through steps and peaks, and some triples of values have effects of their own.
"""

import sys

import numpy as np
import polars as pl

SHOPPERS, LISTINGS, QUERIES, SELLERS, SHELVES, CITIES = 120_000, 40_000, 6000, 2500, 80, 400


def marketplace_log(rows: int, seed: int) -> pl.DataFrame:
    world, random = np.random.default_rng(5), np.random.default_rng(seed)

    def popular(count: int, spread: float) -> np.ndarray:
        weights = world.lognormal(0, spread, count)
        return random.choice(count, rows, p=weights / weights.sum())

    def traits(count: int, size: float = 1.0) -> np.ndarray:
        return world.normal(0, size, (count, 3)).astype(np.float32)

    shopper, listing, query = popular(SHOPPERS, 1.6), popular(LISTINGS, 1.9), popular(QUERIES, 1.7)
    shelf, seller = (world.integers(0, count, LISTINGS)[listing] for count in (SHELVES, SELLERS))
    city, age = (world.integers(0, count, SHOPPERS)[shopper] for count in (CITIES, 7))
    page, platform, badge = popular(9, 0.7), popular(5, 0.7), popular(6, 0.7)
    price = (world.lognormal(3, 0.9, LISTINGS)[listing] * random.lognormal(0, 0.1, rows)).round(2)
    rating, discount = world.uniform(2.5, 5, LISTINGS).round(1)[listing], random.beta(1, 6, rows).round(2)
    rank, hour = random.geometric(0.12, rows), random.uniform(0, 24, rows).round(2)

    style = traits(SHELVES)[shelf] + traits(LISTINGS, 0.5)[listing]
    taste, intent = traits(7, 0.7)[age] + traits(SHOPPERS, 0.7)[shopper], traits(QUERIES)[query]
    logit = -3.1 + 1.6 * np.exp(-np.square(style - taste).sum(1) / 4) + np.exp(-np.abs(style - intent).sum(1) / 2)
    setting = np.hstack([style, intent, traits(9)[page], traits(5)[platform], traits(CITIES, 0.5)[city]])
    logit += np.tanh(setting @ world.normal(0, 0.4, (15, 12)).astype(np.float32)) @ world.normal(0, 0.2, 12)
    for ids, count, size in ((shopper, SHOPPERS, 0.4), (listing, LISTINGS, 0.3), (seller, SELLERS, 0.2)):
        logit += world.normal(0, size, count)[ids]
    budget = world.normal(3, 0.5, 7)[age]
    logit += 0.5 * (rating >= 4.5) * (discount > 0.1) - 0.25 * np.abs(np.log(price) - budget)
    logit += 0.2 * np.sin(hour * np.pi / 12 + age) - world.uniform(0.1, 0.5, 5)[platform] * np.log(rank)
    logit += (world.normal(0, 0.7, (SHELVES, 9, 6)) * (world.random((SHELVES, 9, 6)) < 0.1))[shelf, page, badge]
    p = 1 / (1 + np.exp(-logit))

    ids = {"shopper": shopper, "listing": listing, "query": query, "shelf": shelf, "seller": seller, "city": city}
    ids |= {"age": age, "page": page, "platform": platform, "badge": badge}
    numbers = {"price": price, "rating": rating, "discount": discount, "rank": rank, "hour": hour}
    frame = pl.DataFrame(ids).select(("v" + pl.all().cast(pl.String)).name.keep())
    return frame.with_columns(**numbers, click=(random.random(rows) < p).astype(np.int8), true_p=p)


if __name__ == "__main__":
    marketplace_log(int(sys.argv[1]), int(sys.argv[2])).write_parquet(sys.argv[3])
