import jax
import numpy as np
import pytest

from gauge import compiler
from gauge.groups import SU2, U1
from gauge.lattice import apply_gauge_transformation, compute_plaquette_field
from lattice_flows.manifolds import ExponentialMap, Radial, Spline
from lattice_flows.models import blocks
from lattice_flows.training.user_model.geometry import LinkGeometry
from lattice_flows.training.user_model.jacobian import compare_with_jacobian
from tests.helpers import randomise_parameters, sample_haar_elements

pytestmark = pytest.mark.usefixtures("quick_compiler")


def sample_links(group, lattice):
    return tuple(sample_haar_elements(group, (*lattice, 2), mu) for mu in range(len(lattice)))


@pytest.mark.parametrize(
    "build_masks", [blocks.build_checkerboard_masks, blocks.build_stripe_masks]
)
def test_masks_cover_each_link_once_and_their_features_are_frozen(build_masks):
    lattice, masks = (4, 4, 8), build_masks(3)
    links, counts = sample_links(U1, lattice), np.zeros((3, *lattice, 1))
    for mask in masks:
        counts[mask.direction] += mask.select_sites(lattice)
    np.testing.assert_array_equal(counts, 1)
    moved = *links[:2], links[2] + masks[-1].select_sites(lattice)
    compute_features = jax.jit(lambda links: blocks.compute_frozen_features(U1, links, masks[-1]))
    features = compute_features(links)
    assert len(features) == blocks.count_features(U1, 3)
    np.testing.assert_array_equal(compute_features(moved), features)
    with pytest.raises(ValueError, match="divisible"):
        masks[-1].select_sites((4, 5, 8))


def test_staples_close_the_plaquettes_of_a_link():
    @jax.jit
    def compute_traces(links):
        loops = [SU2.multiply_elements(links[0], s) for s in blocks.compute_staples(SU2, links, 0)]
        return list(map(SU2.compute_trace, [*loops, compute_plaquette_field(SU2, links, 0, 1)]))

    upper, lower, expected = compute_traces(sample_links(SU2, (3, 4)))
    np.testing.assert_allclose([upper, lower], [expected, np.roll(expected, 1, 1)], atol=1e-14)


@pytest.mark.parametrize(
    ("group", "transform"),
    [(U1, Spline(3)), (SU2, ExponentialMap(3, Radial(1), 0))],
    ids=["circle", "sphere"],
)
def test_the_coupling_layer_is_equivariant_with_the_right_jacobian(group, transform):
    widths = [blocks.count_features(group, 2), blocks.count_parameters(group, transform)]
    conditioner = blocks.Conditioner(widths, np.random.default_rng(0))
    mask, lattice = blocks.build_checkerboard_masks(2)[1], (2, 2)
    randomise_parameters(
        layer := blocks.EquivariantCoupling(group, mask, transform, conditioner), 0.3
    )
    # The other groups' Jacobians are slow to compile; benchmarks/user_models.py tests them.
    if group == U1:
        flow = blocks.LinkFlow(blocks.HaarModel(group), [layer])
        (result,) = compare_with_jacobian(LinkGeometry(group, lattice), flow, range(1))
        assert abs(result.log_q_error) < 1e-10

    links, gauge = sample_links(group, lattice), sample_haar_elements(group, (*lattice, 2), 7)
    transform_links = jax.jit(layer.transform_links)
    transform_gauge = jax.jit(lambda links: apply_gauge_transformation(group, links, gauge))
    actual, log_det = transform_links(transform_gauge(links))
    expected = transform_gauge(transform_links(links)[0])
    assert abs(log_det).min() > 1e-3
    np.testing.assert_allclose(
        *(group.convert_to_matrix(each[0]) for each in (actual, expected)), atol=1e-10
    )


def test_a_scanned_flow_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(compiler, "get_platform", lambda: "gpu")
    mask, spline = blocks.build_checkerboard_masks(2)[0], Spline(2)
    widths = [blocks.count_features(U1, 2), blocks.count_parameters(U1, spline)]
    conditioners = [blocks.Conditioner(widths, np.random.default_rng(seed)) for seed in range(3)]
    layers = [blocks.EquivariantCoupling(U1, mask, spline, each) for each in conditioners]
    flow, links = blocks.LinkFlow(blocks.HaarModel(U1), layers), sample_links(U1, (2, 2))
    traced = jax.jit(jax.grad(lambda flow: flow.compute_log_q(links).sum())).trace(flow)
    module = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in module
    assert "callback" not in module
