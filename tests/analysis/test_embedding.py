"""Sparse series in pyerrors, against the exact variance of sums of an AR(1) process."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lattice_flows.analysis.autocorrelation import estimate_column_mean
from lattice_flows.analysis.embedding import SparseSeries, embed_on_grid
from lattice_flows.postprocessing.pyerrors_conversion import _build_obs
from lattice_flows.postprocessing.replica_names import ReplicaLayout

STEP_COUNT = 60_000


def compute_exact_error(coefficients, rho):
    """Of the sum of `coefficients` `[replica, step]` times a process of unit variance."""
    causal = lfilter([1], [1, -rho], coefficients)
    return np.sqrt(np.sum(coefficients * (2 * causal - coefficients)))


@pytest.mark.parametrize("rho", [0.0, 0.95])
@pytest.mark.parametrize("strides", [(2, 2), (20, 20), (20, 6)])
def test_functions_of_sparse_and_dense_series_get_the_exact_error(rho, strides):
    noise = np.random.default_rng(0).normal(size=(2, STEP_COUNT))
    chains = lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise)
    is_stored = np.arange(STEP_COUNT) % np.array(strides)[:, None] == 1
    layouts = [ReplicaLayout(f"test|r{index}", STEP_COUNT, 1) for index in range(2)]
    stored = estimate_column_mean(chains[is_stored])
    series = [
        SparseSeries(chain[mask] - stored.value, np.flatnonzero(mask), STEP_COUNT)
        for chain, mask in zip(chains, is_stored, strict=True)
    ]
    sparse_parts = embed_on_grid(series, stored.error)
    dense_parts = [(chain - chains.mean(), range(STEP_COUNT)) for chain in chains]
    sparse = _build_obs(stored.value, dict(zip(layouts, sparse_parts, strict=True)))
    dense = _build_obs(chains.mean(), dict(zip(layouts, dense_parts, strict=True)))
    for factor in (0, 1, 5, -5):
        (combined := sparse + factor * dense).gamma_method()
        expected = compute_exact_error(is_stored / is_stored.sum() + factor / chains.size, rho)
        assert combined.dvalue == pytest.approx(expected, rel=0.1)
