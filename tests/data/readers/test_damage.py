"""Randomly damaged files of every format. `make bounds` runs these with Numba's bounds checks on."""

import contextlib
import os

import numpy as np
import pytest
from helpers import make_log, timed

import clickleaf
from clickleaf import InputError

ROUNDS = int(os.environ.get("CLICKLEAF_FUZZ_ROUNDS", 150))


SCRAPS = [
    *(bytes([byte]) for byte in b'\0\xff\n\r\t",;|:#[]{}\\ .e-'),
    b"1e999",
    b"9" * 40,
    b"\xe2\x82",
    b"null",
    b"\n\n",
]


def sample_text(form):
    frame = timed(make_log(60)).drop(columns="true_p").assign(tags=[["a", "b"]] * 60)
    rows = list(frame.fillna(1).itertuples())
    return {
        "csv": frame.to_csv(index=False),
        "tsv": frame.drop(columns="tags").to_csv(index=False, sep="\t"),
        "jsonl": frame.to_json(orient="records", lines=True, date_format="iso"),
        "vw": "".join(f"{r.click} 2 'tag|a {r.ad} |b:0.5 price:{r.price}\n" for r in rows),
        "libsvm": "".join(f"{r.click} {r.site}:1 7:{r.price}\n" for r in rows),
        "libffm": "".join(f"{r.click} 0:{r.site}:1 1:7:{r.price}\n" for r in rows),
    }[form].encode()


def damaged(content, random):
    data = bytearray(content)
    for _ in range(random.integers(1, 5)):
        at = random.integers(len(data) + 1) if random.random() < 0.7 else random.integers(min(len(data), 60) + 1)
        choice, scrap = random.integers(4), SCRAPS[random.integers(len(SCRAPS))]
        if choice == 3:
            del data[at:]
        else:
            data[at : at + (0, 1, 20)[choice]] = scrap
    return bytes(data)


@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "vw", "libsvm", "libffm", "parquet"])
def test_any_damage_gives_probabilities_or_a_message(form, tmp_path):
    path, random, answered = tmp_path / f"log.{form}", np.random.default_rng(0), 0
    timed(make_log(60)).to_parquet(path) if form == "parquet" else path.write_bytes(sample_text(form))
    options = {"label": "click", "time": "time"} if form in ("csv", "tsv", "jsonl", "parquet") else {}
    options |= {"recipe": "online", "bits": 8, "rate": 0.1, "passes": 1}
    model, content = clickleaf.train(path, **options), path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(damaged(content, random))
        for get_model in (lambda: model, lambda: clickleaf.train(path, **options)):
            with contextlib.suppress(InputError):
                p = get_model().predict(path)
                assert ((p > 0) & (p < 1)).all()
                answered += 1
    assert 0 < answered < 2 * ROUNDS


def test_damaged_edge_lists_and_forests(tmp_path):
    import lightgbm

    random, x = np.random.default_rng(0), np.random.default_rng(0).integers(0, 9, (300, 2)).astype(float)
    rows = lightgbm.Dataset(x, x.sum(axis=1) > 8, categorical_feature=[1])
    forest = lightgbm.train({"objective": "binary", "verbosity": -1, "num_leaves": 4}, rows, 2).model_to_string()
    jobs = {
        b"# a graph\n1 2 0.5\n2 3 1\n3 1 2\n": lambda path: clickleaf.pagerank(path).ranks,
        forest[: forest.index("feature_importances")].encode(): lambda p: clickleaf.Forest.from_lightgbm(p).predict(x),
    }
    for content, job in jobs.items():
        for _ in range(ROUNDS):
            (tmp_path / "file.txt").write_bytes(damaged(content, random))
            with contextlib.suppress(InputError):
                assert not (job(tmp_path / "file.txt") < 0).any()
