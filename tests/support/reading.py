"""Reading a log into one batch."""

import copy

import numpy as np

from clickleaf.config.training import configure
from clickleaf.data.batch import Batch
from clickleaf.data.inference import infer_schema
from clickleaf.data.log import Log


def read(data, **options):
    log = Log(data, configure(**{"label": "click"} | options))
    schema = infer_schema(log)
    return schema, Batch.concatenate(list(log.batches(schema)))


def written(folder, content, name="log.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_same(batch, other):
    for name in ("numbers", "keys", "clicks", "trials", "time"):
        assert np.array_equal(getattr(batch, name), getattr(other, name), equal_nan=True), name


def flipped(batch, row):
    other = copy.deepcopy(batch)
    other.clicks[row] = 1 - other.clicks[row]
    return other
