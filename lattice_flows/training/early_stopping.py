"""Early stopping: the selection of parameters by a validation loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

_SUMMARY_KEY, _PARAMETER_PREFIX = "best_summary", "best_parameters."
"""The serialised names of `BestParameters`, stored with the optimiser's arrays."""


class EarlyStopping(NamedTuple):
    """A phase ends with the parameters of its lowest validation loss, including those at step 0."""

    compute_validation_loss: Callable[[Any], float]
    """Maps the trainable module to its loss. It is called on rank 0 only."""
    max_stalled_step_count: int | None
    """The phase ends this many steps after the minimum. None runs the whole schedule."""
    interval: int
    """The number of steps between evaluations."""


class BestParameters(NamedTuple):
    """The `parameters` at `step`, whose validation `loss` is the lowest so far."""

    loss: float
    step: int
    parameters: Any

    def select_better(self, loss: float, step: int, parameters: Any) -> Self:
        """Return the given candidate if its `loss` is lower, where NaN is highest, or else self."""
        is_better = loss < self.loss or math.isnan(self.loss)
        return type(self)(loss, step, parameters) if is_better else self

    def serialise_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by serialised name."""
        leaves = enumerate(jax.tree.leaves(self.parameters))
        return {_SUMMARY_KEY: np.array([self.loss, self.step])} | {
            f"{_PARAMETER_PREFIX}{index}": leaf for index, leaf in leaves
        }


def restore_best_parameters(arrays: Mapping[str, np.ndarray], template: Any) -> BestParameters:
    """Invert `serialise_arrays`, given parameters with the same shapes as `template`."""
    leaves, structure = jax.tree.flatten(template)
    saved_leaves = [
        arrays[f"{_PARAMETER_PREFIX}{index}"].reshape(leaf.shape)
        for index, leaf in enumerate(leaves)
    ]
    loss, step = arrays[_SUMMARY_KEY]
    return BestParameters(float(loss), int(step), jax.tree.unflatten(structure, saved_leaves))
