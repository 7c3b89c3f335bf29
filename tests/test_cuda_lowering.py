"""Every program that a job compiles is also traced for a GPU and lowered for CUDA."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import jax
import pytest

import lattice_flows
from gauge import compiler
from gauge.cuda import launch
from gauge.heatbath import passes
from tests.compatibility.write_fixtures import CHECK_OVERRIDES, ENERGY_SOURCE, RUNS
from tests.helpers import clear_program_caches

pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.usefixtures(
    "quick_compiler", "small_proposal_batches", "short_annealing_pilot"
)


class LoweringProgram:
    """A compiled function whose first call also appends its CUDA module to `modules`."""

    def __init__(self, compile_function, modules, function, minimise_kernels=False, **options):
        self._program = compile_function(function, minimise_kernels=minimise_kernels, **options)
        # A new function object, so that JAX does not reuse one platform's trace for the other.
        self._cuda_program = jax.jit(lambda *arguments: function(*arguments), **options)
        self._modules, self._is_lowered = modules, False

    def __getattr__(self, name):
        return getattr(self._program, name)

    def __call__(self, *arguments):
        is_traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(arguments))
        if not (self._is_lowered or is_traced):
            self._is_lowered = True
            with simulate_cuda_platform():
                traced = self._cuda_program.trace(*arguments)
                self._modules.append(traced.lower(lowering_platforms=("cuda",)).as_text())
        return self._program(*arguments)


@contextlib.contextmanager
def simulate_cuda_platform():
    # An explicit default device separates these traces from the others in JAX's caches.
    with (
        jax.default_device(jax.local_devices()[0]),
        mock.patch.multiple(compiler, get_platform=lambda: "gpu", is_cuda_platform=lambda: True),
        mock.patch.object(launch, "get_architecture", return_value=80),
        mock.patch.object(passes, "verify_kernel"),
    ):
        yield


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the other tests run on this GPU")
@pytest.mark.parametrize("name", RUNS)
def test_programs_lower_for_cuda(name, tmp_path, monkeypatch, request):
    modules = []
    monkeypatch.setattr(
        compiler,
        "compile_function",
        functools.partial(LoweringProgram, compiler.compile_function, modules),
    )
    clear_program_caches()
    request.addfinalizer(clear_program_caches)
    monkeypatch.chdir(tmp_path)
    Path("energy.py").write_text(ENERGY_SOURCE)

    (lattice_flows.heatbath if name == "heatbath" else lattice_flows.run)(RUNS[name][0], "run")
    if name == "plaquette-flow":
        lattice_flows.check("run", overrides=CHECK_OVERRIDES)
    assert len(modules) >= 3
    has_chains = name not in ("coupling-flow", "target-flow")
    assert any("xla.gpu.ptx" in module for module in modules) == has_chains
    assert not any("callback" in module for module in modules)
