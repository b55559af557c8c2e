"""lleaves, which needs an older llvmlite than Numba does: compiled_trees.py MODEL ROWS.npy COUNT..."""

import sys
from pathlib import Path

import lleaves
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import fastest

model = lleaves.Model(sys.argv[1])
model.compile()
rows = np.load(sys.argv[2])
print(*(fastest(lambda count=int(count): model.predict(rows[:count], n_jobs=1)) for count in sys.argv[3:]))
