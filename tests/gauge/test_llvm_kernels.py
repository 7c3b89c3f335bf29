"""Kernels that LLVM compiles for the CPU, against NumPy and against plain XLA."""

import ctypes
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gauge import compiler, heatbath
from gauge.actions import WilsonAction
from gauge.groups import SU2, U1
from gauge.heatbath import HeatBath
from gauge.llvm.emitter import emit_kernel
from gauge.llvm.launch import launch_kernel
from gauge.llvm.machine_code import compile_module
from gauge.thread_functions import Store, load_element
from tests.helpers import sample_haar_elements


@pytest.fixture(autouse=True)
def cpu_device():
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def run_kernel(function, lane_count, block_count, thread_count, **arrays):
    source = emit_kernel(function, {name: each.dtype for name, each in arrays.items()}, lane_count)
    return jax.jit(lambda arrays: launch_kernel(source, block_count, thread_count, arrays))(arrays)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "lower_bound", "upper_bound"),
    [("log", 1e-30, 1e30), ("log1p", -1 + 1e-6, 10), ("exp", -80, 80), ("expm1", -1e4, 80)],
)
def test_elementary_functions_are_accurate(name, lower_bound, upper_bound, dtype):
    def store_value(_, index, values):
        return {"values": [Store(index, getattr(jnp, name)(load_element(values, index)))]}

    magnitudes = np.geomspace(1e-30, 1e30, 20001)
    points = np.concatenate([magnitudes, -magnitudes, np.linspace(-2, 2, 4001)])
    points = points[(lower_bound <= points) & (points <= upper_bound)].astype(dtype)
    actual = run_kernel(store_value, 4, 1, len(points), values=points)["values"]
    expected = getattr(np, name)(points.astype(np.longdouble))
    np.testing.assert_allclose(actual, expected.astype(float), rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lane_count", [2, 4, 8, 16])
@pytest.mark.parametrize("column_count", [3, 6, 8])
def test_rows_are_transposed_for_any_vector_width(column_count, lane_count, dtype):
    """Each block adds a permuted row to another. 21 threads leave surplus lanes."""

    def add_row(block_index, index, order, rows, sums):
        source, destination = load_element(order, index) * column_count, index * column_count
        columns = range(column_count)
        values = [load_element(rows, source + k) * (k + 1) for k in columns][::-1]
        values = [
            2 * load_element(sums, destination + k) + values[k] + block_index.astype(dtype)
            for k in columns
        ]
        return {"sums": [Store(destination + k, values[k]) for k in columns]}

    rng = np.random.default_rng(0)
    rows, sums = rng.integers(1000, size=(2, 22, column_count)).astype(dtype)
    order = rng.permutation(22).astype(np.int32)
    actual = run_kernel(add_row, lane_count, 3, 21, order=order, rows=rows.T, sums=sums.T)["sums"]
    increments = (rows[order] * np.arange(1, column_count + 1))[:21, ::-1]
    np.testing.assert_array_equal(actual.T, [*(8 * sums[:21] + 7 * increments + 4), sums[21]])


def test_chain_does_not_depend_on_the_other_chains():
    """The three chains form one group of lanes, on a lattice that does not fill a vector."""
    action = WilsonAction(SU2, (6, 2), 2.0)
    heat_bath = HeatBath(action)
    state = heat_bath.state(tuple(sample_haar_elements(SU2, (6, 2, 3), mu) for mu in range(2)))
    together = heat_bath.sweep(state, 7, 0, 5)
    np.testing.assert_array_equal(
        heat_bath.sweep(state[..., 2:], 7, 0, 5, chain_indices=[2]), together[..., 2:]
    )


def test_plain_xla_pass_agrees(monkeypatch, request):
    """An accelerator without CUDA runs the same thread function through `vmap`."""
    action = WilsonAction(U1, (6, 4), 1.5)
    links = tuple(sample_haar_elements(U1, (6, 4, 3), mu) for mu in range(2))

    def run_sweeps():
        heatbath._compile_programs.cache_clear()
        heat_bath = HeatBath(action, over_relaxations=1)
        return heat_bath.sweep(heat_bath.state(links), 5 << 40, 1 << 50, 2)

    request.addfinalizer(heatbath._compile_programs.cache_clear)
    expected = run_sweeps()
    monkeypatch.setattr(compiler, "get_platform", lambda: "tpu")
    np.testing.assert_allclose(run_sweeps(), expected, atol=1e-11)


def test_cached_code_is_reused_unless_it_is_truncated(tmp_path, request):
    text = "define i32 @get_answer() { ret i32 42 }"
    option = "jax_compilation_cache_dir"
    request.addfinalizer(partial(jax.config.update, option, jax.config.values[option]))
    jax.config.update(option, str(tmp_path))

    def call_function():
        return ctypes.CFUNCTYPE(ctypes.c_int)(compile_module(text, "get_answer"))()

    assert call_function() == 42
    (path,) = tmp_path.iterdir()
    entry, modification_time = path.read_bytes(), path.stat().st_mtime_ns
    assert call_function() == 42
    assert path.stat().st_mtime_ns == modification_time
    path.write_bytes(entry[:-9])
    assert call_function() == 42
    assert path.read_bytes() == entry
