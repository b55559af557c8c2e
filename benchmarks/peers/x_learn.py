"""One pass of xLearn on two threads: x_learn.py fm|ffm FACTORS TRAIN.libffm OUT"""

import os
import sys

import xlearn

os.environ.setdefault("USER", "benchmark")  # it crashes without one
kind, factors, train, out = sys.argv[1:]
model = getattr(xlearn, f"create_{kind}")()
model.setTrain(train)
model.setQuiet()
model.fit({"task": "binary", "k": int(factors), "epoch": 1, "nthread": 2}, out)
