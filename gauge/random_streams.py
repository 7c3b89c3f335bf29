"""Random streams. Every value depends only on the seed, the domain and the stream's global index.

These form the key and the counter of a Philox generator.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gauge.compiler import insert_fusion_barrier
from gauge.philox import LOW_WORD_MASK, fuse_words, generate_philox_words


class StreamDomain(IntEnum):
    """The consumer of a stream. The values belong to the file format and must never change."""

    TRAINING = 0
    PROPOSAL = 1
    ACCEPTANCE = 2
    GAUGE = 3
    SURVEY = 4
    CHAIN = 5
    CHECK = 6
    INTEGRATION = 7
    PILOT = 8
    REVERSE = 9
    FIRST_END = 10
    LAST_END = 11
    TRAJECTORY = 20
    FERMION_SOURCE = 21

    @property
    def first_sweep(self) -> int:
        """The index of its first heat-bath sweep, so that no two domains share random numbers."""
        return int(self) << 48


class RandomStreams(NamedTuple):
    """One stream for each of `stream_indices`, which are below 2⁵⁶."""

    seed: Array | int
    domain: StreamDomain
    stream_indices: Array

    def sample_uniform(self, shape: tuple[int, ...] = (), branch: Array | int = 0) -> Array:
        """Float64 numbers in (0, 1), `[*shape, stream]`. Each `branch` gives different ones."""
        words = fuse_words(self._generate_words(jnp.arange(-(-math.prod(shape) // 2)), branch))
        return self._reshape_uniforms(
            [_convert_to_unit_interval(*words[:2]), _convert_to_unit_interval(*words[2:])], shape
        )

    def select_uniforms(
        self, indices: Array, value_count: Array | int, branch: Array | int
    ) -> Array:
        """`sample_uniform((value_count,), branch)[indices]`, where `value_count` may be traced."""
        call_count = (value_count + 1) // 2
        is_first_half = indices < call_count
        a, b, c, d = self._generate_words(
            jnp.where(is_first_half, indices, indices - call_count), branch
        )
        high, low = (jnp.where(is_first_half[..., None], *pair) for pair in ((a, c), (b, d)))
        return insert_fusion_barrier(_convert_to_unit_interval(high, low))

    def sample_coarse_uniform(self, shape: tuple[int, ...]) -> Array:
        """As `sample_uniform`, with 32 bits each at half the cost.

        For values that enter no weight, such as a gauge transformation.
        """
        words = fuse_words(self._generate_words(jnp.arange(-(-math.prod(shape) // 4)), 0))
        return self._reshape_uniforms(
            [_convert_to_unit_interval(word, 1 << 31) for word in words], shape
        )

    def _generate_words(self, call_indices: Array, branch: Array | int) -> tuple[Array, ...]:
        # XLA would hoist the 20 round keys out of an enclosing loop, and compile a kernel for each.
        inputs = jnp.asarray(self.seed, jnp.uint64), self.stream_indices, branch, call_indices
        seed, stream_indices, branch, call_indices = (
            jnp.asarray(x, jnp.uint64) for x in insert_fusion_barrier(inputs)
        )
        counter = (
            call_indices[..., None],
            branch,
            stream_indices & LOW_WORD_MASK,
            stream_indices >> 32 | int(self.domain) << 24,
        )
        return generate_philox_words(counter, (seed & LOW_WORD_MASK, seed >> 32))

    def _reshape_uniforms(self, parts: Sequence[Array], shape: tuple[int, ...]) -> Array:
        return insert_fusion_barrier(jnp.concatenate(parts))[: math.prod(shape)].reshape(
            *shape, len(self.stream_indices)
        )


def _convert_to_unit_interval(high: Array, low: Array | int) -> Array:
    in_one_to_two = jax.lax.bitcast_convert_type(0x3FF << 52 | high << 20 | low >> 12, jnp.float64)
    return in_one_to_two - (1 - 2.0**-53)
