"""Whether kernels can be launched, and their comparison with the CPU on first use."""

import importlib
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gauge import compiler

_TOLERANCES = {"float32": 2e-3, "float64": 1e-10}


class KernelMismatchError(RuntimeError):
    """A CUDA kernel and the CPU gave different results."""


def can_launch_kernels() -> bool:
    """Whether code traced now runs on an NVIDIA GPU, and NVRTC is installed."""
    if not compiler.is_cuda_platform():
        return False
    try:
        importlib.import_module("cuda.bindings.nvrtc")
    except ImportError:
        warnings.warn(
            "cuda-bindings is not installed, so the heat bath and the gradient flow run as plain "
            "XLA, several times slower. Install lattice-flows with its cuda or cuda13 extra.",
            stacklevel=1,
        )
        return False
    return True


def compare_with_cpu[Inputs, Implementation](
    kernel_description: str,
    dtype: np.dtype,
    sample_inputs: Callable[[], Inputs],
    run_trials: Callable[[Implementation, Inputs], np.ndarray],
    implementations: tuple[Implementation, Implementation],
) -> float:
    """Return the least difference, over trials, between the CUDA and the other implementation.

    `run_trials` returns `[trial, value]`. `KernelMismatchError` is raised if every trial differs
    by more than the rounding of `dtype`.
    """
    gpu, cpu = jax.local_devices()[0], _get_cpu_device()
    # Other threads are outside the caller's trace, and the two programs compile concurrently.
    with ThreadPoolExecutor(2) as pool:
        inputs = pool.submit(_call_on_device, cpu, sample_inputs).result()
        futures = [
            pool.submit(_call_on_device, device, run_trials, implementation, inputs)
            for implementation, device in zip(implementations, (gpu, cpu), strict=True)
        ]
    actual, expected = (future.result() for future in futures)
    differences = (np.abs(actual - expected) / np.maximum(np.abs(expected), 1)).max(axis=1)
    if not (differences <= (tolerance := _TOLERANCES[dtype.name])).any():
        raise KernelMismatchError(
            f"The {kernel_description} in {dtype.name} differs from the CPU pass by "
            f"{differences.min():.1e} on {gpu.device_kind}, and the tolerance is {tolerance:.0e}. "
            "Use another GPU or driver, or the CPU."
        )
    return float(np.nanmin(differences))


def _get_cpu_device() -> Any:
    """Where `JAX_PLATFORMS` excludes the CPU, the reference is XLA's own code on the GPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def _call_on_device[T](device: Any, function: Callable[..., T], *arguments: Any) -> T:
    with jax.enable_x64(True), jax.default_device(device):
        return function(*arguments)
