"""A small ReLU network with one output, in one flat array. BLAS does the multiplying."""

import numpy as np

from clickleaf.arrays import F32, I64
from clickleaf.jit import kernel

MINIBATCH = 128
TILE = 16
"""Rows are scored in whole tiles, since BLAS rounds a ragged edge differently."""


def parameter_count(sizes: I64) -> int:
    return int(((sizes[:-1] + 1) * sizes[1:]).sum())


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


@kernel(allocates=True)
def forward(parameters: F32, sizes: I64, x: F32) -> list[F32]:
    """Every layer's output for the rows of `x`, starting with `x` itself."""
    outputs = [x]
    for layer in range(len(sizes) - 1):
        weights, biases = layer_of(parameters, sizes, layer)
        out = np.dot(outputs[layer], weights)
        floor = np.float32(0 if layer < len(sizes) - 2 else -np.inf)
        for row in range(len(out)):
            for unit in range(len(biases)):
                out[row, unit] = max(out[row, unit] + biases[unit], floor)
        outputs.append(out)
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
