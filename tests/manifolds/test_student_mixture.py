"""The base of a fit, by quadrature."""

import numpy as np
import pytest

from gauge.compiler import compile_function
from lattice_flows.manifolds import Sphere, Torus
from lattice_flows.manifolds.student_mixture import StudentComponent, StudentMixture, embed_points
from tests.manifolds.test_distributions import build_quadrature

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.mark.parametrize("space", [Sphere(2), Torus(2)], ids=str)
def test_density_is_normalised_and_matches_sample_moments(space):
    rng, (nodes, weights) = np.random.default_rng(0), build_quadrature(space)
    # Seven components do not fill their chunks, and the nodes include each centre's antipode.
    centres = np.moveaxis(embed_points(space, nodes[:, rng.choice(len(weights), 7)]), -1, 0)
    components = StudentComponent(
        centres,
        rng.normal(0, 0.5, (7, 2)),
        rng.uniform(0.5, 1.5, (7, 2)),
        rng.normal(0, 0.5, (7, 2, 2)),
        rng.uniform(1, 2, centres.shape[:2]),
    )
    mixture = StudentMixture(space, components, rng.uniform(0.1, 1, 7))
    masses = weights * np.exp(compile_function(StudentMixture.log_density)(mixture, nodes))
    assert masses.sum() == pytest.approx(1, abs=1e-6)

    def compute_moments(points):
        vectors = embed_points(space, np.asarray(points)).reshape(-1, points.shape[1])
        return np.vstack([vectors, (vectors[:, None] * vectors).reshape(-1, points.shape[1])])

    uniforms = rng.random((mixture.uniform_count, 49_152))
    sampled = compute_moments(
        compile_function(StudentMixture.transform_uniforms)(mixture, uniforms)
    )
    errors = sampled.mean(axis=1) - compute_moments(nodes) @ masses
    assert (np.abs(errors) < sampled.std(axis=1) / 55).all()
