"""A closure of traced size, as on a CPU, against one of constant size, as on a GPU."""

import jax
import numpy as np
import pytest
from flax import nnx

from gauge.compiler import compile_function
from gauge.random_streams import RandomStreams, StreamDomain
from lattice_flows.models.closure import Closure
from tests.models.test_plaquette_flow import build_random_flow

pytestmark = pytest.mark.usefixtures("quick_compiler")

STREAMS = RandomStreams(2**63 + 5, StreamDomain.PROPOSAL, np.arange(4))


@pytest.mark.parametrize("value_count", [6, 7])
def test_selected_uniforms_are_entries_of_the_sampled_array(value_count):
    indices = np.array([[5, 0, 3], [2, 4, 1]])
    actual = jax.jit(lambda count: STREAMS.select_uniforms(indices, count, 3))(value_count)
    expected = jax.jit(lambda: STREAMS.sample_uniform((value_count,), 3))()[indices]
    np.testing.assert_array_equal(actual, expected)


def test_traced_size_gives_the_draws_of_a_constant_size(monkeypatch):
    """On 48 sites, a closure of 35 has a bulk and padding steps, and one of 60 is truncated."""
    sample_links = compile_function(lambda flow: flow.sample_links(STREAMS, (6, 8)))
    for closure_size in (35, 60):
        flow = build_random_flow("u1", closure_size)
        constant_flow = nnx.clone(flow)
        with monkeypatch.context() as patch:
            patch.setattr("gauge.compiler.get_platform", lambda: "gpu")
            constant_flow._closure = Closure(closure_size)
        actual, expected = (
            np.concatenate(list(map(np.ravel, jax.tree.leaves(sample_links(each)))))
            for each in (flow, constant_flow)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=False)


def test_traced_size_has_a_reverse_mode_derivative():
    graph, parameters, tables = nnx.split(build_random_flow("u1", 35), nnx.Param, ...)

    def compute_path_loss(parameters):
        flow = nnx.merge(graph, parameters, tables)
        return flow.compute_log_q(flow.sample_links(STREAMS, (6, 8))[0]).sum()

    gradient = jax.eval_shape(jax.grad(compute_path_loss), parameters)
    assert jax.tree.structure(gradient) == jax.tree.structure(parameters)
