"""Random Functional models with branches, operations, and shared, nested and frozen layers."""

import math
import random

import keras
import pytest
from keras import layers as L
from keras import ops

from parity import assert_same_steps, unsettle

ACTIVATIONS = [None, "relu", "tanh", "sigmoid", "gelu", "silu", "elu", "softplus", "leaky_relu"]


class Maker:
    """Grows a model from a seed. Each move makes a tensor of 2 to 4 axes from earlier ones."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice
        self.tensors, self.used = [], []

    def size(self):
        return self.rng.randint(3, 6)

    def like(self, x):
        """An earlier tensor of the same shape, or else a new one."""
        others = [t for t in self.tensors if t.shape == x.shape and t is not x]
        return self.pick(others) if others else L.Dense(x.shape[-1], "tanh")(x)

    def apply(self, part, x):
        part.trainable = self.rng.random() > 0.2
        self.used.append((part, x.shape))
        return part(x)

    def dense(self, x):
        penalty = self.pick([None, None, "l2"])
        options = {"use_bias": self.pick([True, False]), "kernel_regularizer": penalty}
        return self.apply(L.Dense(self.size(), self.pick(ACTIVATIONS), **options), x)

    def shared(self, x):
        fitting = [part for part, shape in self.used if shape == x.shape]
        if fitting:
            return self.pick(fitting)(x)
        part = L.Dense(x.shape[-1], "tanh")
        return part(self.apply(part, x))

    def nested(self, x):
        inner = [keras.Input(x.shape[1:]), L.Dense(self.size()), L.BatchNormalization(), L.ReLU()]
        return self.apply(keras.Sequential(inner), x)

    def normalize(self, x):
        return self.apply(self.pick([L.BatchNormalization, L.LayerNormalization])(), x)

    def convolve(self, x):
        if x.ndim == 2:
            return self.apply(L.RepeatVector(self.size()), x)
        kind = self.pick(["Conv", "Conv", "SeparableConv", "DepthwiseConv"])
        sizes = [self.pick([1, 2, 3])] if kind == "DepthwiseConv" else [self.size(), 2]
        options = {self.pick(["strides", "dilation_rate"]): self.pick([1, 2]), "padding": "same"}
        part = getattr(L, f"{kind}{x.ndim - 2}D")
        return self.apply(part(*sizes, activation=self.pick(ACTIVATIONS), **options), x)

    def pool(self, x):
        if x.ndim == 2:
            return self.dense(x)
        kind = self.pick(["Max", "Average", "GlobalAverage"])
        part = getattr(L, f"{kind}Pooling{x.ndim - 2}D")
        return (part() if kind == "GlobalAverage" else part(2, padding="same"))(x)

    def attend(self, x):
        x = ops.tanh(x if x.ndim == 3 else ops.reshape(x, (-1, x.shape[1], size_of(x, 2))))
        causal = self.pick([True, False])
        if self.pick([True, False]):
            return L.MultiHeadAttention(2, 2)(x, self.like(x), use_causal_mask=causal)
        return L.Attention()([x, self.like(x)], use_causal_mask=causal)

    def merge(self, x):
        y = self.like(x)
        return self.pick(
            [
                lambda: L.Add()([x, y]),
                lambda: L.Average()([x, y, x]),
                lambda: L.Multiply()([x, ops.sigmoid(y)]),
                lambda: L.Concatenate(self.rng.randrange(1, x.ndim))([x, y]),
                lambda: x - y[:, :1],
                lambda: x / (ops.square(y) + 1),
                lambda: ops.maximum(x, y + 0.123),
                lambda: ops.where(y > 0.123, x, -y),
                lambda: ops.einsum("b...i,b...j->bij", ops.tanh(x), ops.tanh(y)) / size_of(x, 1),
            ]
        )()

    def pointwise(self, x):
        functions = [ops.sin, ops.erf, ops.softsign, ops.relu6, ops.softmax, ops.arcsinh]
        return self.pick(functions)(x * self.rng.uniform(-1.5, 1.5) + self.rng.uniform(-1, 1))

    def reduce(self, x):
        axis = self.rng.randrange(1, x.ndim)
        return x - 0.5 * self.pick([ops.mean, ops.max, ops.logsumexp])(x, axis, keepdims=True)

    def rearrange(self, x):
        axis = self.rng.randrange(1, x.ndim)
        size, before = x.shape[axis], (slice(None),) * axis
        widths = [(0, 0)] * axis + [(1, 2)] + [(0, 0)] * (x.ndim - axis - 1)
        return self.pick(
            [
                lambda: ops.swapaxes(x, axis, -1),
                lambda: x[(*before, slice(None, None, -1))],
                lambda: x[(*before, slice(None, None, 2 if size > 4 else 1))],
                lambda: ops.take(x, [self.rng.randrange(size) for _ in range(4)], axis),
                lambda: ops.pad(x, widths, self.pick(["constant", "symmetric"])),
                lambda: ops.roll(x, 1, axis),
                lambda: ops.stack([x, self.like(x)], 1) if x.ndim < 4 else L.Flatten()(x),
            ]
        )()

    def model(self):
        moves = [self.dense, self.shared, self.nested, self.normalize, self.convolve, self.pool]
        moves += [self.attend, self.merge, self.merge, self.pointwise, self.reduce, self.rearrange]
        ranks = [self.rng.randint(1, 3) for _ in range(self.rng.randint(1, 2))]
        inputs = [keras.Input([self.size() for _ in range(rank)]) for rank in ranks]
        self.tensors = [self.dense(x) for x in inputs]
        ends = list(self.tensors)
        for _ in range(self.rng.randint(5, 12)):
            x = self.pick(ends if self.rng.random() < 0.8 else self.tensors)
            self.tensors.append(self.pick(moves)(x))
            ends = [end for end in ends if end is not x] + self.tensors[-1:]
        outputs = [L.Dense(2, "softsign")(end) for end in ends]
        return keras.Model(*(x if len(x) > 1 else x[0] for x in (inputs, outputs)))


def size_of(x, first_axis):
    return math.prod(x.shape[first_axis:])


SEEDS = [seed if seed < 3 else pytest.param(seed, marks=pytest.mark.full) for seed in range(203)]


@pytest.mark.usefixtures("quick_initializers")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_model(client, seed):
    model = Maker(seed).model()
    unsettle(model)
    # JAX shares a maximum's gradient among the elements that equal it. XLA may compute those a
    # second time with other rounding, find none equal, and divide 0 by 0.
    has_max = any(type(operation).__name__ == "Max" for operation in model.operations)
    assert_same_steps(client, model, jit=not has_max)
