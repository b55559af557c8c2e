"""Low-rank cross layers beside a ReLU network. With P, Q and R for the three layers, the logit of an input x is

    x . P(x)  +  x . R(x + x * Q(x))  +  deep(x)

DCNv2 has one stack of cross layers. Pairs then take over its first layer, and products of three are hardly learned, so
here pairs have a layer of their own.
"""

from typing import NamedTuple

import numpy as np

from clickleaf.learners import network
from clickleaf.learners.matrices import new_matrix
from clickleaf.learners.network import backward, forward, parameter_count, transpose_layers
from clickleaf.runtime.arrays import F32, I64, require
from clickleaf.runtime.jit import kernel

PAIRS, INNER, OUTER, DEEP = range(4)
_RANKS = 16, 32, 32
_START_SIZES = 1.0, 0.3, 0.0  # of each layer's second factor. Random pairs let vectors grow from the first rows on


class Layers(NamedTuple):
    crosses: I64
    """For each cross layer its inputs, rank and outputs."""
    deep: I64
    """The ReLU network's widths, from the inputs to 1."""


def plan_layers(inputs: int, hidden: tuple[int, ...]) -> Layers:
    """The inputs are padded to whole cache lines."""
    width = -(-max(inputs, 1) // 16) * 16
    return Layers(
        np.array([[width, rank, width] for rank in _RANKS], np.int64), np.array([width, *hidden, 1], np.int64)
    )


def check_layers(layers: Layers) -> None:
    network.check_sizes(layers.deep, 1)
    require(layers.crosses.shape == (DEEP, 3) and (layers.crosses[:, 0] == layers.deep[0]).all(), "layers")
    for sizes in layers.crosses:
        network.check_sizes(sizes, layers.deep[0])


def count_parameters(layers: Layers) -> int:
    return sum(map(parameter_count, (*layers.crosses, layers.deep)))


def initial_parameters(layers: Layers, embedded: int, seed: int) -> F32:
    """The first `embedded` inputs start near 0, and only they are crossed, so a new network hardly changes a logit."""
    parts = [network.initial_parameters(sizes, seed + n) for n, sizes in enumerate((*layers.crosses, layers.deep))]
    random = np.random.default_rng(seed + len(parts))
    for part, sizes, size in zip(parts, layers.crosses, _START_SIZES, strict=False):
        weights = network.layer_of(part, sizes, 1)[0][:, :embedded]
        weights[:] = random.normal(0, size / np.sqrt(len(weights)), weights.shape)
    return np.concatenate(parts)


@kernel(allocates=True)
def _part(parameters: F32, layers: Layers, number: int) -> tuple[F32, I64]:
    """The parameters from those of one of the four parts on, and its sizes."""
    start = 0
    for earlier in range(number):
        start += parameter_count(layers.crosses[earlier])
    return parameters[start:], layers.deep if number == DEEP else layers.crosses[number]


@kernel(allocates=True)
def transpose_all(parameters: F32, layers: Layers, out: F32) -> None:
    for number in range(DEEP + 1):
        own, sizes = _part(parameters, layers, number)
        transpose_layers(own, sizes, _part(out, layers, number)[0])


@kernel(allocates=True, reorder=True)
def cross_forward(parameters: F32, layers: Layers, x: F32, logits: F32) -> list[list[F32]]:
    """Fill `logits`. Returns each part's outputs, for `cross_backward`."""
    crossed, outputs = new_matrix(len(x), x.shape[1]), [[x]][:0]
    for number in range(DEEP + 1):
        own, sizes = _part(parameters, layers, number)
        outputs.append(forward(own, sizes, crossed if number == OUTER else x, number == DEEP))
        factors = outputs[number][-1]
        for row in range(len(x) if number == INNER else 0):
            for at in range(x.shape[1]):
                crossed[row, at] = x[row, at] + x[row, at] * factors[row, at]
    pairs, outer, deep = outputs[PAIRS][-1], outputs[OUTER][-1], outputs[DEEP][-1]
    for row in range(len(x)):
        summed = np.float32(0)
        for at in range(x.shape[1]):
            summed += x[row, at] * (pairs[row, at] + outer[row, at])
        logits[row] = summed + deep[row, 0]
    return outputs


@kernel(allocates=True)
def _backward_part(
    transposed: F32, layers: Layers, number: int, outputs: list[F32], slopes: F32, gradients: F32
) -> F32:
    own, sizes = _part(transposed, layers, number)
    return backward(own, sizes, outputs, slopes, _part(gradients, layers, number)[0], number == DEEP)


@kernel(allocates=True)
def cross_backward(
    transposed: F32, layers: Layers, outputs: list[list[F32]], slopes: F32, gradients: F32, of_inputs: F32
) -> None:
    """Fill `gradients` and `of_inputs` from each row's slope of the loss."""
    x = outputs[PAIRS][0]
    of_logits, of_factors = new_matrix(len(x), 1), new_matrix(len(x), x.shape[1])
    for row in range(len(x)):
        of_logits[row, 0] = slope = slopes[row]
        for at in range(x.shape[1]):
            of_factors[row, at] = slope * x[row, at]
    by_pairs = _backward_part(transposed, layers, PAIRS, outputs[PAIRS], of_factors, gradients)
    of_crossed = _backward_part(transposed, layers, OUTER, outputs[OUTER], of_factors, gradients)
    pairs, inner, outer = outputs[PAIRS][-1], outputs[INNER][-1], outputs[OUTER][-1]
    for row in range(len(x)):
        slope = slopes[row]
        for at in range(x.shape[1]):
            of_factors[row, at] = of_crossed[row, at] * x[row, at]
        for at in range(x.shape[1]):
            by_pairs[row, at] += slope * (pairs[row, at] + outer[row, at])
        for at in range(x.shape[1]):
            by_pairs[row, at] += of_crossed[row, at] + of_crossed[row, at] * inner[row, at]
    by_inner = _backward_part(transposed, layers, INNER, outputs[INNER], of_factors, gradients)
    by_deep = _backward_part(transposed, layers, DEEP, outputs[DEEP], of_logits, gradients)
    for row in range(len(x)):
        for at in range(x.shape[1]):
            of_inputs[row, at] = by_pairs[row, at] + by_inner[row, at] + by_deep[row, at]
