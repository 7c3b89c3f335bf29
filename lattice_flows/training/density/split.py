"""The split of points into training and validation rows, which repeated rows do not cross."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from lattice_flows.errors import InputError
from lattice_flows.manifolds.spaces import Space
from lattice_flows.manifolds.student_mixture import convert_to_points, embed_points

_RESOLUTION = 1e-9
_MIN_GROUP_COUNT = 20
_MAX_VALIDATION_ROW_COUNT = 10_000
# A point with more rows is a cell of a rounding grid. Its rows are independent observations, and
# to withhold them all would leave a hole in the density.
_MAX_GROUP_SIZE = 32


class PointSplit(NamedTuple):
    """Points `[coordinate, row]`, in a random order."""

    training: np.ndarray
    validation: np.ndarray
    validation_groups: np.ndarray
    """A label `[row]` that is equal for copies of one observation."""


def label_points(space: Space, points: np.ndarray) -> np.ndarray:
    """Return the index `[row]` of each of `points` `[coordinate, row]` among the distinct ones."""
    keys = np.rint(flatten_vectors(embed_points(space, points)) / _RESOLUTION).astype(np.int64)
    order = np.lexsort(keys.T)
    is_new = np.diff(keys[order], axis=0).any(axis=1)
    labels = np.zeros(len(keys), int)
    labels[order[1:]] = np.cumsum(is_new)
    return labels


def flatten_vectors(vectors: np.ndarray) -> np.ndarray:
    """Map `[factor, d + 1, row]` to `[row, factor (d + 1)]`, for Euclidean distances."""
    return vectors.reshape(-1, vectors.shape[-1]).T


def split_points(space: Space, points: np.ndarray, fraction: float, seed: int) -> PointSplit:
    """Withhold `fraction` of `points` `[coordinate, row]`. The order of the rows has no effect.

    All copies of a point are on one side. Each but the first is displaced by about half the
    distance to the nearest other point, so that no component gains by collapsing onto them.
    """
    rng, labels = np.random.default_rng([seed, 0]), label_points(space, points)
    order = np.argsort(labels, kind="stable")
    points, labels, counts = points[:, order], labels[order], np.bincount(labels)
    is_first = np.diff(labels, prepend=-1) > 0
    groups = np.cumsum(is_first | (counts[labels] > _MAX_GROUP_SIZE)) - 1
    if len(counts) < 2 or groups[-1] + 1 < _MIN_GROUP_COUNT:
        raise InputError(
            f"The data have {len(counts)} distinct points. Give at least {_MIN_GROUP_COUNT}."
        )
    if not is_first.all():
        vectors = embed_points(space, points)
        distinct = flatten_vectors(vectors[..., is_first])
        # An exact search in many dimensions would compare all pairs.
        distances, _ = KDTree(distinct).query(distinct[counts > 1], [2], eps=space.dim / 4)
        scales = np.repeat(distances[:, 0], counts[counts > 1] - 1) / (2 * math.sqrt(space.dim))
        offsets = scales * rng.standard_normal((*vectors.shape[:2], len(scales)))
        points[:, ~is_first] = convert_to_points(space, vectors[..., ~is_first] + offsets)
    groups = rng.permutation(groups[-1] + 1)[groups]
    order = np.argsort(groups, kind="stable")
    points, groups = points[:, order], groups[order]
    boundary_group = groups[min(round(fraction * len(groups)), _MAX_VALIDATION_ROW_COUNT)]
    boundary = np.searchsorted(groups, np.clip(boundary_group, 2, (groups[-1] + 1) // 2))
    return PointSplit(points[:, boundary:], points[:, :boundary], groups[:boundary])


def estimate_mean(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return the mean of `values` and its standard error, with only `groups` independent.

    error² = G / (G - 1) Σ_g [Σ_{i ∈ g} (value_i - mean)]² / n², for G groups; NaN if G = 1.
    """
    mean, group_count = float(values.mean()), len(np.unique(groups))
    square_sum = float((np.bincount(groups, values - mean) ** 2).sum())
    if group_count < 2:
        return mean, math.nan
    return mean, math.sqrt(square_sum * group_count / (group_count - 1)) / len(values)
