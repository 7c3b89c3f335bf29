"""A sum over all ranks from inside a compiled CPU program, by MPI.

JAX's own CPU collectives (Gloo) take milliseconds on ranks that have one core each, which is longer
than a training step. A program with a `jax.pure_callback` is never written to the compilation
cache, so the callback is registered by name with XLA's foreign function interface (FFI).
"""

import ctypes
import functools
import traceback

import jax
import numpy as np
from jax import Array

from lattice_flows.errors import LatticeFlowsError
from lattice_flows.runtime.ranks import get_world_ranks

_TARGET_NAME = "lattice_flows_sum_over_ranks"
# Byte offsets in the structures of XLA's stable binary interface, xla/ffi/api/c_api.h.
_FRAME_EXTENSION, _FRAME_ARGUMENTS = 8, 72
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION = 8, 24, 24
_BUFFER_DATA, _BUFFER_DIMENSIONS = 24, 40
_METADATA_EXTENSION_TYPE, _INTERFACE_VERSION = 1, (0, 1)


def sum_over_ranks(values: Array, predecessor: Array) -> Array:
    """Sum the float64 vector `values` over all ranks, after `predecessor` is computed.

    All ranks must execute their calls in the same order, and XLA orders only dependent calls.
    """
    _register_handler()
    result_spec = jax.ShapeDtypeStruct((len(values),), np.float64)
    return jax.ffi.ffi_call(_TARGET_NAME, result_spec, input_output_aliases={0: 0})(
        values, predecessor
    )


@functools.cache
def _register_handler() -> None:
    jax.ffi.register_ffi_target(_TARGET_NAME, jax.ffi.pycapsule(_handle_call), platform="cpu")


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def _handle_call(frame: int) -> None:
    """Sum the first argument in place, or report the interface version at registration."""
    try:
        from mpi4py import MPI

        extension = _read_word(frame + _FRAME_EXTENSION)
        if extension and (
            ctypes.c_int32.from_address(extension + _EXTENSION_TYPE).value
            == _METADATA_EXTENSION_TYPE
        ):
            version_address = _read_word(extension + _EXTENSION_METADATA) + _METADATA_VERSION
            (ctypes.c_int32 * 2).from_address(version_address)[:] = list(_INTERFACE_VERSION)
            return
        buffer = _read_word(_read_word(frame + _FRAME_ARGUMENTS))
        length = _read_word(_read_word(buffer + _BUFFER_DIMENSIONS))
        data = (ctypes.c_double * length).from_address(_read_word(buffer + _BUFFER_DATA))
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, np.frombuffer(data))
    # ctypes would discard the exception, and the program would continue with a partial sum.
    except BaseException:
        get_world_ranks().abort_job(traceback.format_exc(), LatticeFlowsError.exit_code)


def _read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value
