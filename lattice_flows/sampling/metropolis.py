"""Independence Metropolis, on scalar weights alone.

It is a compiled loop on the host, so it does not wait for the draws queued on the devices.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.llvm.emitter import KernelSource, emit_kernel
from gauge.llvm.launch import call_kernel
from gauge.thread_functions import Store, load_element


class ChainState(NamedTuple):
    """The index and log weight of the chain's current proposal."""

    proposal_index: int = 0
    log_weight: float = -np.inf

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, float]) -> Self:
        """Deserialise the state from a block's `attributes`, which are empty for a new chain."""
        if not attributes:
            return cls()
        return cls(int(attributes["held_proposal"]), float(attributes["held_log_weight"]))

    def to_attributes(self) -> dict[str, float]:
        """Serialise the state as attributes of the block that it ends."""
        return {"held_proposal": self.proposal_index, "held_log_weight": self.log_weight}


def advance_chain(
    state: ChainState, start_index: int, log_weights: np.ndarray, log_u: np.ndarray
) -> tuple[ChainState, np.ndarray]:
    """Test the proposals from `start_index`; return the final state and the index at each step.

    A proposal is accepted if log w - log w_current > log u, with `log_weights` and `log_u`
    `[proposal]`. A non-finite weight is rejected. A `state` without a finite weight is replaced by
    the first proposal that has one, which is therefore also the state at the steps before it.
    """
    if state.log_weight == -np.inf and (is_finite := np.isfinite(log_weights)).any():
        index = int(is_finite.argmax())
        state = ChainState(start_index + index, float(log_weights[index]))
    arrays = {
        "chain_indices": np.empty(len(log_weights), np.int64),
        "indices": np.array([state.proposal_index, start_index], np.int64),
        "log_u": np.ascontiguousarray(log_u, float),
        "log_weights": np.ascontiguousarray(log_weights, float),
        "state_weight": np.array([state.log_weight], float),
    }
    call_kernel(_emit_chain_kernel(), len(log_weights), 1, arrays)
    final_state = ChainState(int(arrays["indices"][0]), float(arrays["state_weight"][0]))
    return final_state, arrays["chain_indices"]


@functools.cache
def _emit_chain_kernel() -> KernelSource:
    dtypes = dict.fromkeys(("log_u", "log_weights", "state_weight"), "float64")
    with jax.enable_x64(True):
        return emit_kernel(
            _test_proposal, dtypes | {"chain_indices": "int64", "indices": "int64"}, 1
        )


def _test_proposal(step: Array, _: Array, **arrays: Array) -> dict[str, list[Store]]:
    """One step, as a block of one thread. "indices" are the state's and the first proposal's."""
    zero = jnp.int32(0)
    log_weight, log_u = (load_element(arrays[name], step) for name in ("log_weights", "log_u"))
    state_weight, state_index = (load_element(arrays[k], zero) for k in ("state_weight", "indices"))
    is_accepted = (log_weight - state_weight > log_u) & (log_weight < np.inf)
    index = jnp.where(is_accepted, load_element(arrays["indices"], 1) + step, state_index)
    return {
        "chain_indices": [Store(step, index)],
        "indices": [Store(zero, index)],
        "state_weight": [Store(zero, jnp.where(is_accepted, log_weight, state_weight))],
    }
