"""A pickled booster's p for a public test file, and its seconds on 1 and 2 threads: scoring.py PICKLE LOG"""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import fastest
from logs import PUBLIC

booster, features = pickle.loads(Path(sys.argv[1]).read_bytes()), PUBLIC[sys.argv[2]].for_peers("test")[0]
seconds = [fastest(partial(booster.predict, features, threads), 2) for threads in (1, 2)]
print(json.dumps({"p": booster.predict(features, 2).tolist(), "seconds": seconds}))
