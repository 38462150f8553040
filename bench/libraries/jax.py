"""JAX under `jax.jit`, on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np

from bench.cases import Shape
from bench.libraries.base import ADAM_RATE, EPSILON, SGD_RATE, Array, Function
from bench.libraries.numpy import NumPy


class Jax(NumPy):
    xp = jnp
    version = jax.__version__

    def __init__(self, device: str) -> None:
        super().__init__(device)
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_enable_compilation_cache", False)  # first calls are reported as cold

    def upload(self, array: np.ndarray) -> Array:
        return jax.device_put(array).block_until_ready()

    def compile(self, function: Function) -> Function:
        # The length of a selection can't be traced.
        compiled = function if function == self.masked else jax.jit(function)
        return lambda *arguments: compiled(*arguments).block_until_ready()

    def reset(self) -> None:
        jax.clear_caches()

    def masked(self, x: Array, mask: Array) -> Array:
        return x[mask]

    def softmax(self, x: Array) -> Array:
        return jax.nn.softmax(x)

    def transpose(self, x: Array) -> Array:
        return x.T

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        return jax.nn.gelu(x @ weight.T + bias, approximate=True)

    def conv(self, x: Array, weight: Array) -> Array:
        return jax.lax.conv(x, weight, (1, 1), "SAME")

    def conv_forward(
        self, x: Array, weight: Array, stride: int, padding: int, groups: int
    ) -> Array:
        return jax.lax.conv_general_dilated(
            x, weight, (stride,) * 2, [(padding,) * 2] * 2, feature_group_count=groups
        )

    def conv_input_grad(self, slope: Array, weight: Array, shape: Shape, **settings: int) -> Array:
        forward = lambda x: self.conv_forward(x, weight, **settings)
        return jax.vjp(forward, jnp.zeros(shape, slope.dtype))[1](slope)[0]

    def conv_weight_grad(self, slope: Array, x: Array, shape: Shape, **settings: int) -> Array:
        forward = lambda weight: self.conv_forward(x, weight, **settings)
        return jax.vjp(forward, jnp.zeros(shape, slope.dtype))[1](slope)[0]

    def mlp_step(self, *weights: Array) -> Function:
        def loss(weights: Array, x: Array, labels: Array) -> Array:
            w1, b1, w2, b2 = weights
            return _cross_entropy(jax.nn.relu(x @ w1.T + b1) @ w2.T + b2, labels)

        def update(weights: Array, x: Array, labels: Array) -> Array:
            value, gradients = jax.value_and_grad(loss)(weights, x, labels)
            return jax.tree.map(lambda w, g: w - SGD_RATE * g, weights, gradients), value

        return _stateful(update, weights)

    def cnn_step(self, conv1: Array, conv2: Array, w: Array, b: Array) -> Function:
        def pair(conv: Array) -> Array:
            return jnp.ones(len(conv), w.dtype), jnp.zeros(len(conv), w.dtype)

        def loss(weights: Array, x: Array, labels: Array) -> Array:
            layers, w, b = weights
            statistics = []
            for conv, scale, shift in layers:
                x = self.conv(x, conv).transpose(0, 2, 3, 1)
                mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
                statistics.append((variance, mean))
                x = jax.nn.relu((x - mean) * jax.lax.rsqrt(variance + EPSILON) * scale + shift)
                x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, _POOL, _POOL, "VALID")
                x = x.transpose(0, 3, 1, 2)
            return _cross_entropy(x.reshape(len(x), -1) @ w.T + b, labels), statistics

        def update(state: Array, x: Array, labels: Array) -> Array:
            weights, means, squares, running, count = state
            (value, batch), gradients = jax.value_and_grad(loss, has_aux=True)(weights, x, labels)
            running = jax.tree.map(lambda r, s: 0.9 * r + 0.1 * s, running, batch)
            means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
            squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)

            def adam(weight: Array, mean: Array, square: Array) -> Array:
                root = jnp.sqrt(square / (1 - 0.999**count))
                return weight - ADAM_RATE * mean / (1 - 0.9**count) / (root + 1e-8)

            weights = jax.tree.map(adam, weights, means, squares)
            return (weights, means, squares, running, count + 1), value

        weights = ([(conv, *pair(conv)) for conv in (conv1, conv2)], w, b)
        means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
        running = [pair(conv1), pair(conv2)]
        return _stateful(update, (weights, means, squares, running, jnp.ones((), w.dtype)))


_POOL = (1, 2, 2, 1)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def _stateful(update: Function, state: Array) -> Function:
    compiled = jax.jit(update, donate_argnums=0)

    def step(x: Array, labels: Array) -> Array:
        nonlocal state
        state, loss = compiled(state, x, labels)
        return loss.block_until_ready()

    return step
