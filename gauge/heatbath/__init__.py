"""A checkerboard heat bath with over-relaxation, for many chains at once."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gauge import compiler
from gauge.actions import Action
from gauge.heatbath.algebra import LINK_REPRESENTATIONS
from gauge.heatbath.checkerboard import Checkerboard, build_weight_operand
from gauge.heatbath.random_counter import RandomCounter
from gauge.heatbath.update import LinkUpdate
from gauge.lattice import Links

MAX_STATE_SIZE = 2**31 - 1
"""The maximum number of real values in a state, since a kernel's indices have 32 bits."""


class HeatBath:
    """A sweep is one heat-bath pass over every link, then `over_relaxations` further passes.

    It needs JAX's 64-bit mode, whatever the `dtype` of its state.
    """

    def __init__(
        self, action: Action, over_relaxations: int = 4, dtype: DTypeLike = np.float64
    ) -> None:
        if not jax.config.values["jax_enable_x64"]:
            raise ValueError("the heat bath's random numbers need jax.enable_x64(True)")
        self.action, self.over_relaxations = action, over_relaxations
        build, self._pack, self._unpack, self._sweep = _compile_programs(
            LinkUpdate.from_action(action),
            over_relaxations,
            np.dtype(dtype),
            compiler.get_platform(),
        )
        self._checkerboard = build(action, build_weight_operand(action))

    @property
    def updates_per_sweep(self) -> int:
        """The number of single-link updates in one sweep of one chain."""
        return self.action.link_count * (1 + self.over_relaxations)

    def state(self, links: Links) -> Array:
        """The state `[part, link, chain]` with one chain for each configuration of `links`."""
        max_chain_count = MAX_STATE_SIZE // (
            2 * LINK_REPRESENTATIONS[self.action.group].entry_count * self.action.link_count
        )
        if links[0].shape[-1] > max_chain_count:
            raise ValueError(f"one state holds at most {max_chain_count} chains of this lattice")
        return self._pack(self._checkerboard, links)

    def links(self, state: Array) -> Links:
        """The links of `state`, in float64."""
        return self._unpack(self._checkerboard, state)

    def sweep(
        self,
        state: Array,
        seed: int,
        first: int,
        count: int = 1,
        chain_indices: ArrayLike | None = None,
    ) -> Array:
        """Run `count` sweeps with indices from `first`. A chain must use each index only once.

        `chain_indices` select the chains' random numbers; by default they count from 0.
        """
        indices = np.arange(state.shape[-1]) if chain_indices is None else np.asarray(chain_indices)
        counter = RandomCounter.from_beta(self.action.group, self.action.beta, seed, first, indices)
        return self._sweep(self._checkerboard, state, counter, count)


@lru_cache(maxsize=8)
def _compile_programs(
    update: LinkUpdate, over_relaxation_count: int, dtype: np.dtype, platform: str
) -> tuple[jax.stages.Wrapped, ...]:
    """The programs that build, pack, unpack and sweep, for any β.

    `update` and `platform` are only part of the cache key.
    """
    functions: tuple[Callable[..., Any], ...] = (
        Checkerboard.from_action,
        partial(Checkerboard.pack_links, dtype=dtype),
        Checkerboard.unpack_links,
        partial(Checkerboard.run_sweeps, over_relaxation_count=over_relaxation_count),
    )
    return tuple(map(compiler.compile_function, functions))
