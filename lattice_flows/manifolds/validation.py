"""Validation of the arrays that users pass as points and parameters. Failures are `ValueError`s."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from lattice_flows.manifolds.spaces import Space, Sphere

_NORM_TOLERANCE = 1e-4


def convert_to_real(name: str, values: ArrayLike) -> np.ndarray:
    """Return the argument `name` as a float64 array, if `values` are finite real numbers."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must be an array, got rows of unequal length") from None
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}")
    if not (is_finite := np.isfinite(array)).all():
        raise ValueError(f"{name} must be finite, got {array[~is_finite][0]}")
    return array.astype(float, copy=False)


def get_namespace(values: Any) -> Any:
    """Return `jax.numpy` for a JAX array or tracer, and otherwise `numpy`."""
    return jnp if isinstance(values, Array) else np


def convert_parameter(name: str, values: ArrayLike) -> Any:
    """Return `convert_to_real(name, values)`, or a JAX array if any of `values` is traced."""
    return jnp.asarray(values, float) if _is_traced(values) else convert_to_real(name, values)


def require_values(name: str, values: Any, is_valid: Any, requirement: str) -> None:
    """Raise `ValueError` unless all of `is_valid` are true. Traced `values` are not checked."""
    if not (_is_traced(values) or is_valid.all()):
        raise ValueError(f"{name} must be {requirement}, got {values[~is_valid][0]:g}")


def validate_mean(mean: ArrayLike, min_length: int = 1) -> Any:
    """Return a copy of `mean` as a vector, if it has at least `min_length` entries."""
    vector = convert_parameter("mean", mean)
    if vector.ndim != 1 or len(vector) < min_length:
        raise ValueError(
            f"mean must be a list of {min_length} or more numbers, got shape {vector.shape}"
        )
    return vector.copy()


def broadcast_parameter(name: str, values: ArrayLike, size: int) -> Any:
    """Return the argument `name`, one number or `size` of them, with shape `[size]`."""
    array = convert_parameter(name, values)
    if array.shape not in ((), (1,), (size,)):
        expected = "one number" + f", or have shape ({size},)" * (size > 1)
        raise ValueError(f"{name} must be {expected}, got shape {array.shape}")
    return get_namespace(array).broadcast_to(array, size)


def validate_points(space: Space, points: ArrayLike, name: str = "points") -> Array:
    """Return `points` as an array `[coordinate, ...]` on `space`. Traced values are not checked."""
    if _is_traced(points):
        array, values = jnp.asarray(points), None
    else:
        values = convert_to_real(name, points)
        array = points if isinstance(points, np.ndarray | Array) else values  # type: ignore[assignment]
    if array.shape[:1] != (space.size,):
        raise ValueError(
            f"{name} on {space} must have shape ({space.size}, ...), with the coordinate first, "
            f"got {array.shape}"
        )
    if values is not None and isinstance(space, Sphere):
        norms = np.ravel(np.linalg.norm(values, axis=0))
        if len(invalid := np.flatnonzero(np.abs(norms - 1) > _NORM_TOLERANCE)):
            raise ValueError(
                f"{name} must be unit vectors, and point {invalid[0]} has norm "
                f"{norms[invalid[0]]:.6g}; divide each by its norm"
            )
    return array


def _is_traced(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
