"""Layers of a small network, with their weights in one flat array."""

import numpy as np

from clickleaf.learners.matrices import SPARE, multiply, new_matrix, transpose
from clickleaf.runtime.arrays import F32, I64, require, within
from clickleaf.runtime.jit import kernel

MINIBATCH = 128
_NO_FLOOR = np.float32(-np.inf)


@kernel()
def parameter_count(sizes: I64) -> int:
    count = SPARE
    for layer in range(len(sizes) - 1):
        count += (sizes[layer] + 1) * sizes[layer + 1]
    return count


def check_sizes(sizes: I64, outputs: int) -> None:
    require(sizes.ndim == 1 and len(sizes) > 1 and sizes[-1] == outputs and within(sizes - 1, 2**28), "layers")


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
def forward(parameters: F32, sizes: I64, x: F32, relu: bool) -> list[F32]:
    """Every layer's output, starting with `x` itself. The last layer is always linear."""
    outputs = [x]
    for layer in range(len(sizes) - 1):
        weights, biases = layer_of(parameters, sizes, layer)
        outputs.append(new_matrix(len(x), len(biases)))
        floor = np.float32(0) if relu and layer < len(sizes) - 2 else _NO_FLOOR
        multiply(outputs[layer], weights, biases, floor, outputs[layer + 1])
    return outputs


@kernel(allocates=True)
def transpose_layers(parameters: F32, sizes: I64, out: F32) -> None:
    """Each layer's weights as `backward` takes them, in the same places."""
    for layer in range(len(sizes) - 1):
        transpose(layer_of(parameters, sizes, layer)[0], _transposed_layer(out, sizes, layer))


@kernel(allocates=True)
def _transposed_layer(transposed: F32, sizes: I64, layer: int) -> F32:
    return layer_of(transposed, sizes, layer)[0].reshape(sizes[layer + 1], sizes[layer])


@kernel(allocates=True, reorder=True)
def backward(transposed: F32, sizes: I64, outputs: list[F32], slopes: F32, gradients: F32, relu: bool) -> F32:
    """Fill `gradients` from the loss's slopes at the outputs, which are a `new_matrix`. Returns those at the inputs."""
    for layer in range(len(sizes) - 2, -1, -1):
        of_weights, of_biases = layer_of(gradients, sizes, layer)
        below, nothing = outputs[layer], of_biases[:0]
        multiply(below.T, slopes, nothing, _NO_FLOOR, of_weights)
        of_biases[:] = 0
        for row in range(len(slopes)):
            for unit in range(len(of_biases)):
                of_biases[unit] += slopes[row, unit]
        above, slopes = slopes, new_matrix(len(below), below.shape[1])
        multiply(above, _transposed_layer(transposed, sizes, layer), nothing, _NO_FLOOR, slopes)
        if layer and relu:
            for row in range(len(below)):
                for unit in range(below.shape[1]):
                    slopes[row, unit] = slopes[row, unit] if below[row, unit] > 0 else np.float32(0)
    return slopes


@kernel(reorder=True)
def adagrad(parameters: F32, squares: F32, gradients: F32, rate: np.float32) -> None:
    for at in range(len(parameters)):
        squares[at] += gradients[at] * gradients[at]
        parameters[at] -= rate * gradients[at] / np.sqrt(squares[at] + np.float32(1))
