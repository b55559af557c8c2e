"""mcgrad's multicalibration error in standard deviations, and its p-value: segment_error.py LOG P.npy"""

import sys
from pathlib import Path

import numpy as np
from mcgrad.metrics import MulticalibrationError

sys.path.insert(0, str(Path(__file__).parents[1]))
from logs import PUBLIC

features, labels, categories = PUBLIC[sys.argv[1]].for_peers("test")
numbers = [name for name in features if name not in categories]
frame = features.astype(dict.fromkeys(categories, str)).assign(label=labels, p=np.load(sys.argv[2]))
error = MulticalibrationError(
    frame, "label", "p", categorical_segment_columns=categories, numerical_segment_columns=numbers
)
print(error.mce_sigma, error.mce_pvalue)
