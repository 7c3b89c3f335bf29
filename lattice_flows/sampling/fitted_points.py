"""Samples of a density that was fitted to points."""

import numpy as np
from jax import Array

from gauge import compiler
from gauge.random_streams import RandomStreams, StreamDomain
from lattice_flows.manifolds.flow import Flow

_BATCH_SIZE = 4096


def draw_fitted_points(flow: Flow, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` points `[row, coordinate]`, and their log weights `[row]`, which are 0.

    A fitted density is its own target, so its costly log q is not evaluated.
    """
    draw_batch = compiler.compile_function(_draw_batch)
    points = np.empty((count, flow.base.space.size))
    for start in range(0, count, _BATCH_SIZE):
        batch = np.asarray(draw_batch(flow, seed, start + np.arange(_BATCH_SIZE)))
        points[start : start + _BATCH_SIZE] = batch[: count - start]
    return points, np.zeros(count)


def _draw_batch(flow: Flow, seed: Array, indices: Array) -> Array:
    streams = RandomStreams(seed, StreamDomain.PROPOSAL, indices)
    return flow.transform_uniforms(streams.sample_uniform((flow.uniform_count,)))[0].T
