"""A small ReLU network with one output, in one flat array."""

import numpy as np

from clickleaf.learners.simd import at_least, load16, store
from clickleaf.runtime.arrays import F32, I64
from clickleaf.runtime.jit import kernel

MINIBATCH = 128
TILE = 8
_PADDING = 16  # so that a vector can be loaded from any weight


def parameter_count(sizes: I64) -> int:
    return int(((sizes[:-1] + 1) * sizes[1:]).sum()) + _PADDING


def initial_parameters(sizes: I64, seed: int) -> F32:
    """He's start for the hidden layers. The output starts at 0, so a new network changes no logit."""
    random = np.random.default_rng(seed)
    parameters = np.zeros(parameter_count(sizes), np.float32)
    for layer in range(len(sizes) - 2):
        weights, _ = layer_of(parameters, sizes, layer)
        weights[:] = random.normal(0, np.sqrt(1 / max(sizes[layer], 1)), weights.shape)
    return parameters


@kernel(allocates=True)
def layer_of(parameters: F32, sizes: I64, layer: int) -> tuple[F32, F32]:
    """Views of a layer's weights, (inputs, outputs), and biases."""
    start = 0
    for earlier in range(layer):
        start += (sizes[earlier] + 1) * sizes[earlier + 1]
    stop = start + sizes[layer] * sizes[layer + 1]
    return parameters[start:stop].reshape(sizes[layer], sizes[layer + 1]), parameters[stop : stop + sizes[layer + 1]]


@kernel()
def _multiply_tile(x: F32, first: int, weights: F32, unit: int, out: F32) -> None:
    """TILE rows by 16 units, in registers. Lanes past the last unit read on into the next weights, unused."""
    inputs, units = weights.shape
    a = b = c = d = e = f = g = h = load16(weights, 0) * 0
    r0, r1, r2, r3 = x[first], x[first + 1], x[first + 2], x[first + 3]
    r4, r5, r6, r7 = x[first + 4], x[first + 5], x[first + 6], x[first + 7]
    for at in range(inputs):
        w = load16(weights, at * units + unit)
        a, b, c, d = a + w * r0[at], b + w * r1[at], c + w * r2[at], d + w * r3[at]
        e, f, g, h = e + w * r4[at], f + w * r5[at], g + w * r6[at], h + w * r7[at]
    for row, sums in enumerate((a, b, c, d, e, f, g, h)):
        store(out, 16 * row, sums)


@kernel()
def _apply_layer(x: F32, weights: F32, biases: F32, floor: np.float32, tile: F32, out: F32) -> None:
    for first in range(0, len(x), TILE):
        for unit in range(0, len(biases), 16):
            _multiply_tile(x, first, weights, unit, tile)
            for row in range(TILE):
                if unit + 16 <= len(biases):
                    store(out[first + row], unit, at_least(load16(tile, 16 * row) + load16(biases, unit), floor))
                else:
                    for lane in range(len(biases) - unit):
                        out[first + row, unit + lane] = max(tile[row, lane] + biases[unit + lane], floor)


@kernel(allocates=True)
def forward(parameters: F32, sizes: I64, x: F32) -> list[F32]:
    """Every layer's output, starting with `x` itself, whose rows fill whole tiles.

    Not by BLAS, whose rounding depends on a row's place in the batch.
    """
    outputs, tile = [x], np.empty((TILE, 16), np.float32)
    for layer in range(len(sizes) - 1):
        weights, biases = layer_of(parameters, sizes, layer)
        outputs.append(np.empty((len(x), len(biases)), np.float32))
        floor = np.float32(0 if layer < len(sizes) - 2 else -np.inf)
        _apply_layer(outputs[layer], weights, biases, floor, tile, outputs[layer + 1])
    return outputs


@kernel(allocates=True, reorder=True)
def backward(parameters: F32, sizes: I64, outputs: list[F32], slopes: F32, gradients: F32, to_inputs: bool) -> F32:
    """Fill `gradients` from the slopes of the loss, (rows, 1). With `to_inputs`, return the inputs' slopes."""
    for layer in range(len(sizes) - 2, -1, -1):
        of_weights, of_biases = layer_of(gradients, sizes, layer)
        below = outputs[layer]
        np.dot(below.T, slopes, of_weights)
        of_biases[:] = 0
        for row in range(len(slopes)):
            for unit in range(len(of_biases)):
                of_biases[unit] += slopes[row, unit]
        if layer or to_inputs:
            slopes = np.dot(slopes, layer_of(parameters, sizes, layer)[0].T)
        if layer:
            for row in range(len(below)):
                for unit in range(below.shape[1]):
                    slopes[row, unit] = slopes[row, unit] if below[row, unit] > 0 else np.float32(0)
    return slopes


@kernel(reorder=True)
def adagrad(parameters: F32, squares: F32, gradients: F32, rate: np.float32) -> None:
    for at in range(len(parameters)):
        squares[at] += gradients[at] * gradients[at]
        parameters[at] -= rate * gradients[at] / np.sqrt(squares[at] + np.float32(1))
