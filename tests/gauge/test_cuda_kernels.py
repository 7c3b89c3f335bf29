"""The emitted kernels: on the GPU if there is one, else as C++ on the CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gauge import IWASAKI, compiler, heatbath, observables
from gauge.actions import ImprovedAction, WilsonAction
from gauge.cuda import launch
from gauge.cuda.emitter import emit_kernel
from gauge.cuda.verification import KernelMismatchError
from gauge.groups import SU2, SU3, SU3_DIAGONAL, U1
from gauge.heatbath import HeatBath, accelerator_pass, cpu_pass, passes
from gauge.heatbath.checkerboard import Checkerboard
from gauge.heatbath.in_sweep_estimator import InSweepEstimator
from gauge.heatbath.link_thread import LinkThread, PassKind
from gauge.heatbath.staple_weights import FIXED_COLUMN_COUNT, PATH_COLUMN_COUNT
from gauge.heatbath.update import LinkUpdate
from gauge.thread_functions import Store, load_element
from tests.gauge.host_kernels import launch_on_host
from tests.helpers import sample_haar_elements

pytestmark = pytest.mark.usefixtures("quick_compiler")

# action, dtype, is_heatbath, estimator.
KERNELS = [
    (WilsonAction(SU3, (2, 4, 2, 6), 0), "float64", True, InSweepEstimator(True)),
    (WilsonAction(SU3, (4, 2, 6), 0), "float32", False, None),
    (ImprovedAction(SU3, (4, 8), 0, IWASAKI), "float32", True, None),
    (ImprovedAction(SU2, (4, 8, 4), 0), "float64", False, InSweepEstimator(True)),
    (WilsonAction(SU2, (6, 4), 0), "float32", True, InSweepEstimator(False)),
    (WilsonAction(SU3_DIAGONAL, (2, 6, 4), 0), "float64", True, InSweepEstimator(True)),
    (ImprovedAction(SU3_DIAGONAL, (8, 4), 0), "float32", False, InSweepEstimator(False)),
    (ImprovedAction(U1, (4, 4, 4, 4), 0), "float32", True, InSweepEstimator(True)),
    (WilsonAction(U1, (10, 6), 0), "float64", False, None),
]
every_kernel = pytest.mark.parametrize(
    ("action", "dtype", "is_heatbath", "estimator"),
    KERNELS,
    ids=[f"{a.group.name}-{len(a.loops)}-loops-{len(a.lattice)}d-{t}" for a, t, *_ in KERNELS],
)


def build_thread(action, dtype, is_heatbath, *options):
    kind = PassKind.HEAT_BATH if is_heatbath else PassKind.OVER_RELAXATION
    return LinkThread(LinkUpdate.from_action(action), np.dtype(dtype), kind, *options)


@pytest.fixture(autouse=True)
def kernel_launcher(monkeypatch):
    if not compiler.is_cuda_platform():
        monkeypatch.setattr(launch, "launch_kernel", launch_on_host)
    yield
    passes.verify_kernel.cache_clear()
    heatbath._compile_programs.cache_clear()


@every_kernel
def test_kernel_agrees_with_the_cpu_pass(action, dtype, is_heatbath, estimator):
    difference = passes.verify_kernel(action, build_thread(action, dtype, is_heatbath, estimator))
    assert difference < {"float64": 1e-12, "float32": 1e-4}[dtype]


@pytest.mark.parametrize(
    ("action", "dtype", "is_heatbath", "column_count"),
    [
        (WilsonAction(SU3, (2, 4), 0), "float32", False, FIXED_COLUMN_COUNT),
        (WilsonAction(U1, (2, 4, 6), 0), "float64", True, PATH_COLUMN_COUNT),
    ],
    ids=["su3-fixed", "u1-path"],
)
def test_weighted_kernel_agrees_with_the_cpu_pass(action, dtype, is_heatbath, column_count):
    difference = passes.verify_kernel(
        action, build_thread(action, dtype, is_heatbath, None, column_count)
    )
    assert difference < {"float64": 1e-12, "float32": 1e-4}[dtype]


@every_kernel
def test_ptx_assembles_for_ampere_and_hopper(action, dtype, is_heatbath, estimator):
    """The assembler rejects any instruction that the declared ISA version lacks."""
    nvjitlink = pytest.importorskip("cuda.bindings.nvjitlink")
    source = accelerator_pass.emit_pass_kernel(build_thread(action, dtype, is_heatbath, estimator))
    ptx = launch.compile_ptx(source.text, 80).encode()
    assert re.findall(rb"\.version (.*)", ptx) == [b"8.0"]
    for architecture in ("sm_80", "sm_90"):
        linker = nvjitlink.create(1, [f"-arch={architecture}"])
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel.ptx")
        nvjitlink.complete(linker)
        assert nvjitlink.get_linked_cubin_size(linker) > 1000
        nvjitlink.destroy(linker)


@pytest.mark.parametrize("uses_cuda", [False, True])
@pytest.mark.parametrize(
    "action",
    [WilsonAction(SU3, (2, 4, 6), 1.0), ImprovedAction(U1, (4, 8, 4), 1.0, 1 / 8)],
    ids=["su3", "u1-rectangles-alone"],
)
def test_measurement_pass_gives_the_loop_means(action, uses_cuda, monkeypatch):
    monkeypatch.setattr(compiler, "is_cuda_platform", lambda: uses_cuda)
    links = tuple(sample_haar_elements(action.group, (*action.lattice, 3), mu) for mu in range(3))

    @compiler.compile_function
    def measure_means(links):
        checkerboard = Checkerboard.from_action(action)
        means = checkerboard.measure_loop_means(checkerboard.pack_links(links))
        return means, {name: getattr(observables, name)(action.group, links) for name in means}

    actual, expected = measure_means(links)
    assert actual.keys() == action.loop_lengths.keys()
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), atol=1e-14)


def test_sweeps_agree_on_a_large_lattice(monkeypatch):
    """With one slab, the CPU updates the links in the same order as a GPU."""
    action = WilsonAction(SU2, (48, 60), 2.0)
    links = tuple(sample_haar_elements(SU2, (*action.lattice, 3), mu) for mu in range(2))

    def run_sweeps(uses_kernels):
        monkeypatch.setattr(compiler, "is_cuda_platform", lambda: uses_kernels)
        heatbath._compile_programs.cache_clear()
        heat_bath = HeatBath(action, over_relaxations=1)
        return heat_bath.sweep(heat_bath.state(links), 5 << 40, 1 << 50, 2, chain_indices=[4, 9, 2])

    monkeypatch.setattr(cpu_pass, "_SLAB_LINK_COUNT", action.link_count)
    np.testing.assert_allclose(run_sweeps(True), run_sweeps(False), atol=1e-9)


@pytest.mark.parametrize(("correct_text", "faulty_text"), [("log1p(", "log("), (" ^ ", " | ")])
def test_faulty_kernel_is_rejected_before_any_sweep(correct_text, faulty_text, monkeypatch):
    launch_kernel = launch.launch_kernel

    def launch_faulty_kernel(source, *arguments):
        text = source.text.replace(correct_text, faulty_text)
        return launch_kernel(source._replace(text=text), *arguments)

    monkeypatch.setattr(launch, "launch_kernel", launch_faulty_kernel)
    monkeypatch.setattr(compiler, "is_cuda_platform", lambda: True)
    heatbath._compile_programs.cache_clear()
    heat_bath = HeatBath(WilsonAction(SU2, (4, 4), 2.0))
    with pytest.raises(KernelMismatchError, match="heat-bath kernel for su2 in float64"):
        heat_bath.sweep(heat_bath.state((sample_haar_elements(SU2, (4, 4, 2)),) * 2), 1, 0)


def test_emitted_gradient_matches_jax():
    def compute_energy(x):
        return jnp.maximum(jnp.cos(x) ** 3, -0.2) * jnp.where(x < jnp.inf, jnp.exp(-x * x), 1)

    def store_force(thread_index, points, forces):
        force = jax.grad(compute_energy)(load_element(points, thread_index))
        return {"forces": [Store(thread_index, force)]}

    source = emit_kernel(store_force, {"points": np.float64, "forces": np.float64})
    arrays = {"points": np.linspace(-3, 3, 200), "forces": np.full(200, 7.0)}
    actual = jax.jit(lambda arrays: launch.launch_kernel(source, 150, arrays))(arrays)["forces"]
    expected = jax.vmap(jax.grad(compute_energy))(arrays["points"][:150])
    np.testing.assert_allclose(actual, np.append(expected, arrays["forces"][150:]), atol=1e-14)


def test_unsupported_primitive_is_named():
    def store_cube_root(thread_index, values):
        return {"values": [Store(thread_index, jnp.cbrt(load_element(values, thread_index)))]}

    with pytest.raises(NotImplementedError, match="cbrt"):
        emit_kernel(store_cube_root, {"values": np.float32})
