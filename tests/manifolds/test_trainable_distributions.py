"""The parameters of distributions under `jit`, `grad` and `vmap`, and their training."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from scipy import optimize, special, stats

from lattice_flows.manifolds import (
    AutoregressiveTorus,
    Flow,
    Mixture,
    ProjectedNormal,
    Spline,
    VonMises,
    VonMisesFisher,
    WrappedNormal,
)

pytestmark = pytest.mark.usefixtures("quick_compiler")


def build_sphere_mixture(x):
    covariance = np.eye(3) + x * np.array([[1, 0.2, 0], [0.2, 0, -0.1], [0, -0.1, 2]])
    components = [VonMisesFisher([x, 1, -1], 5 * x), ProjectedNormal([1, x, 0], covariance)]
    return Mixture(components, [x, 1])


def build_torus_mixture(x):
    components = [VonMises([x, 1, 2], [0, x, 9 * x]), WrappedNormal([1, x, 0], [x, 2 * x, 5 * x])]
    return Mixture(components, [x, 1])


@pytest.mark.parametrize("build_mixture", [build_sphere_mixture, build_torus_mixture])
def test_traced_arguments_match_constants_and_finite_differences(build_mixture):
    point, step = np.array([0.6, 0, -0.8]), 1e-5

    def evaluate_density(x):
        return build_mixture(x).log_density(point)

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(evaluate_density)))(
        0.9 + np.array([-step, 0, step])
    )
    assert values[1] == pytest.approx(float(jax.jit(lambda: evaluate_density(0.9))()), abs=1e-12)
    assert slopes[1] == pytest.approx(float(values[2] - values[0]) / (2 * step), abs=1e-8)


def test_maximum_likelihood_of_module_parameters_matches_scipy():
    points = stats.vonmises_fisher([0.6, 0, 0.8], 40).rvs(500, random_state=0)
    start, unflatten = ravel_pytree(VonMisesFisher([0, 1, 1], 0.5))
    compute_loss = jax.jit(jax.value_and_grad(lambda x: -unflatten(x).log_density(points.T).mean()))
    actual = unflatten(optimize.minimize(compute_loss, start, jac=True, tol=1e-9).x)
    expected_mean, expected_concentration = stats.vonmises_fisher.fit(points)
    np.testing.assert_allclose(actual.mean, expected_mean, atol=1e-6)
    np.testing.assert_allclose(actual.concentration, expected_concentration, rtol=1e-6)


@pytest.mark.parametrize("dim", [1, 5])
def test_sample_gradient_in_concentration_is_unbiased(dim):
    """d⟨mean·x⟩/dκ = 1 - A² - D A/κ, with A = I_{(D+1)/2}(κ) / I_{(D-1)/2}(κ)."""
    kappas, axis = np.array([0.5, 3, 1e4]), np.eye(dim + 1)[0]
    uniforms = np.random.default_rng(0).random((VonMisesFisher(axis, 1).uniform_count, 20_000))

    def sample_heights(kappa, uniforms):
        return VonMisesFisher(axis, kappa).transform_uniforms(uniforms)[0]

    slopes = np.asarray(jax.jit(jax.vmap(jax.jacfwd(sample_heights), (0, None)))(kappas, uniforms))
    ratios = special.ive((dim + 1) / 2, kappas) / special.ive((dim - 1) / 2, kappas)
    errors = slopes.mean(axis=1) - (1 - ratios**2 - dim * ratios / kappas)
    assert (np.abs(errors) < 4 * stats.sem(slopes, axis=1)).all()


def test_flow_has_the_parameters_of_its_base_only_on_request():
    base, bijection = VonMises([1], 2), AutoregressiveTorus(1, Spline(2), width=2)
    counts = [
        len(jax.tree.leaves(nnx.state(module, nnx.Param)))
        for module in (bijection, Flow(base, bijection), Flow(base, bijection, train_base=True))
    ]
    assert counts == [counts[0], counts[0], counts[0] + 2]


def test_flows_share_a_structure_only_if_their_constant_bases_are_equal():
    bijection = AutoregressiveTorus(1, Spline(2), width=2)
    first, equal, other = (
        jax.tree.structure(Flow(Mixture([VonMises([1], kappa)]), bijection)) for kappa in (2, 2, 3)
    )
    assert first == equal != other
