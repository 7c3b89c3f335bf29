"""The heat bath's random numbers, which depend only on the seed, sweep, chain and link."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gauge.groups import Group
from gauge.philox import LOW_WORD_MASK, generate_philox_words

WORDS_PER_CALL = 4


class RandomCounter(NamedTuple):
    """The inputs of a heat-bath pass besides the links. All but `coupling` are uint64."""

    coupling: Array
    """β/N of each chain."""
    seed: Array
    sweep_index: Array
    """Below 2⁵⁵."""
    chain_indices: Array
    """The global index of each chain, below 2³²."""

    @classmethod
    def from_beta(
        cls,
        group: Group,
        beta: ArrayLike,
        seed: ArrayLike,
        sweep_index: ArrayLike,
        chain_indices: ArrayLike,
    ) -> "RandomCounter":
        """The counter with `coupling` = `beta` / N; `beta` is a scalar or `[chain]`."""
        coupling = jnp.broadcast_to(
            jnp.asarray(beta, float) / group.colour_count, jnp.shape(chain_indices)
        )
        return cls(
            coupling,
            *(jnp.asarray(each, jnp.uint64) for each in (seed, sweep_index, chain_indices)),
        )

    def generate_words(self, link_index: Array, call_index: Array) -> tuple[Array, ...]:
        """The `WORDS_PER_CALL` random 32-bit words for each `link_index` and `call_index`."""
        link_index, call_index = link_index.astype(jnp.uint64), call_index.astype(jnp.uint64)
        # The top bit separates these counters from those of `RandomStreams`.
        last_word = call_index | self.sweep_index >> 32 << 8 | 1 << 31
        counter = link_index, self.sweep_index & LOW_WORD_MASK, self.chain_indices, last_word
        return generate_philox_words(counter, (self.seed & LOW_WORD_MASK, self.seed >> 32))


def convert_to_uniform(word: Array, dtype: DTypeLike) -> Array:
    """A number in (0, 1), with as many of the bits of `word` as `dtype` holds."""
    bit_count = min(31, jnp.finfo(dtype).nmant)
    return ((word >> 32 - bit_count).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-bit_count
