"""The binary tree over classes that hierarchical softmax descends."""

import heapq
from collections import deque

import numpy as np

from clickleaf.data.hashing import mix
from clickleaf.learners.base import Examples
from clickleaf.learners.linear import entries
from clickleaf.runtime.arrays import F32, F64, I32, Array
from clickleaf.runtime.jit import kernel

_SKETCH = 128
_CLUSTERED_LEVELS = 10  # deeper groups have too few rows to say which classes are alike

Branch = int | tuple["Branch", "Branch"]


def build_tree(counts: F64, sample: Examples) -> I32:
    """Each node's two children, breadth first from the root. A child c below 0 is the class ~c.

    Classes that occur with the same inputs go to the same side, which makes each node's choice one that a
    linear model can make. Small groups are finished by Huffman's rule, which keeps frequent classes shallow.
    """
    profiles: Array = np.zeros((len(counts), _SKETCH), np.float32)
    _sketch(sample, profiles)
    seen = np.bincount(sample.clicks.astype(np.int64), minlength=len(counts))[:, None]
    profiles = (profiles - seen * (profiles.sum(axis=0) / max(sample.rows, 1))) / (seen + 2)
    queue = deque([_cluster(np.arange(len(counts)), counts + 0.5, profiles, _CLUSTERED_LEVELS)])
    children: list[list[int]] = []
    while queue:
        branch = queue.popleft()
        assert isinstance(branch, tuple)
        children.append([])
        for child in branch:
            children[-1].append(~child if isinstance(child, int) else len(children) + len(queue))
            if not isinstance(child, int):
                queue.append(child)
    return np.array(children, np.int32)


@kernel()
def _sketch(sample: Examples, profiles: F32) -> None:
    for row in range(len(sample.base)):
        for entry in entries(sample, row):
            scattered = mix(np.uint64(sample.hashes[entry]))
            sign = 1 if scattered >> np.uint64(63) else -1
            profiles[int(sample.clicks[row]), scattered % np.uint64(_SKETCH)] += sign * sample.values[entry]


def _cluster(classes: Array, counts: F64, profiles: Array, levels: int) -> Branch:
    """Cut along the direction in which the classes differ most, where that separates them best."""
    if len(classes) <= 2 or not levels:
        return _huffman(classes, counts)
    weights = counts[classes] / counts[classes].sum()
    centred = profiles[classes] - weights @ profiles[classes]
    along = centred @ centred[np.argmax(weights * np.square(centred).sum(axis=1))]
    for _ in range(8):
        along = centred @ ((weights * along) @ centred)
        along /= np.abs(along).max() + 1e-300
    order = np.argsort(along, kind="stable")
    share, moment = np.cumsum(weights[order])[:-1], np.cumsum((weights * along)[order])[:-1]
    separation = (moment**2 + 1e-12 * (share * (1 - share)) ** 2) / (share * (1 - share) + 0.1)
    cut = 1 + int(np.argmax(separation))
    left, right = (_cluster(classes[side], counts, profiles, levels - 1) for side in (order[:cut], order[cut:]))
    return left, right


def _huffman(classes: Array, counts: F64) -> Branch:
    heap: list[tuple[float, int, Branch]] = [(float(counts[c]), c, c) for c in classes.tolist()]
    heapq.heapify(heap)
    while len(heap) > 1:
        (rarest, tie, left), (rare, _, right) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (rarest + rare, tie, (left, right)))
    return heap[0][2]
