"""Control over how XLA fuses work on a CPU.

Its CPU backend copies a producer into every consumer. By default, it regenerates a random number
for each table look-up and recomputes a matrix for each entry of a product, which costs several
times the arithmetic and much compile time.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

_CPU_OPTIONS = {
    # The first pass drops barriers before fusion; the second cannot compile a loop that has one.
    # The third splits kernels over threads, which costs more than these small ones gain.
    "xla_disable_hlo_passes": (
        "cse_barrier_expander,small-while-loop-hoisting,cpu-parallel-task-assigner"
    ),
    # Buffers are reused immediately, so that they stay in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # XLA's default is 256 bits, even where the processor has wider vectors.
    "xla_cpu_prefer_vector_width": 512,
    # The library's sums round differently with the number of threads, so it gets products only.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# The first pass splits each long sum into several kernels, for accuracy. The second gives each
# loop-invariant scalar a kernel. XLA takes about 12 ms to compile a kernel, however small.
_KERNEL_SPLITTING_PASSES = "tree_reduction_rewriter,while-loop-invariant-code-motion"


def get_platform() -> str:
    """The platform, such as "cpu" or "gpu", of the device that code traced now will run on."""
    device = jax.config.values["jax_default_device"]
    return getattr(device, "platform", device) or jax.default_backend()


def is_cuda_platform() -> bool:
    """Whether that device is an NVIDIA GPU. JAX names AMD's platform "gpu" too."""
    return (
        get_platform() == "gpu" and "cuda" in jax.local_devices()[0].client.platform_version.lower()
    )


def insert_fusion_barrier[T](values: T) -> T:
    """Return `values`, computed only once inside a function compiled by `compile_function`."""
    return jax.lax.optimization_barrier(values) if get_platform() == "cpu" else values


def fuse_pair(first: Array, second: Array) -> tuple[Array, Array]:
    """`insert_fusion_barrier` for two real arrays of one shape, which one kernel then computes.

    For two separate results, XLA compiles a kernel for each division or gather that they share.
    """
    if get_platform() != "cpu":
        return first, second
    packed = insert_fusion_barrier(jax.lax.complex(first, second))
    return packed.real, packed.imag


def compile_function(
    function: Callable[..., Any], *, minimise_kernels: bool = False, **options: Any
) -> jax.stages.Wrapped:
    """`jax.jit` for an outermost function, with the options that `insert_fusion_barrier` needs.

    `minimise_kernels` compiles faster on a CPU, but sums serially, so it must not serve a weight.
    """
    cpu_options = dict(_CPU_OPTIONS)
    if minimise_kernels:
        passes = cpu_options["xla_disable_hlo_passes"]
        cpu_options["xla_disable_hlo_passes"] = f"{passes},{_KERNEL_SPLITTING_PASSES}"
    is_cpu = get_platform() == "cpu"
    return jax.jit(function, compiler_options=cpu_options if is_cpu else None, **options)
