"""Launching emitted kernels, from compiled JAX code or from Python.

A kernel is registered with XLA's foreign function interface (FFI), under a digest of its source.
No Python runs at a launch, and the program can be sharded and cached like any other.
"""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.llvm.emitter import KERNEL_NAME, KernelSource
from gauge.llvm.machine_code import compile_module

_HANDLER_NAME = "handle_call"
# The byte offsets are those of XLA's stable binary interface, xla/ffi/api/c_api.h. At registration,
# a call frame has an extension of type 1, whose metadata receives the interface's version, 0.1.
_HANDLER = """
define ptr @{handler}(ptr %frame) {{
%extension_address = getelementptr i8, ptr %frame, i64 8
%extension = load ptr, ptr %extension_address
%has_extension = icmp ne ptr %extension, null
br i1 %has_extension, label %inspect, label %launch
inspect:
%type_address = getelementptr i8, ptr %extension, i64 8
%type = load i32, ptr %type_address
%is_registration = icmp eq i32 %type, 1
br i1 %is_registration, label %register, label %launch
register:
%metadata_address = getelementptr i8, ptr %extension, i64 24
%metadata = load ptr, ptr %metadata_address
%version = getelementptr i8, ptr %metadata, i64 24
store <2 x i32> <i32 0, i32 1>, ptr %version, align 4
ret ptr null
launch:
%buffers_address = getelementptr i8, ptr %frame, i64 72
%buffers = load ptr, ptr %buffers_address
{loads}
call void @{kernel}({arguments})
ret ptr null
}}"""
_ARGUMENT_LOAD = """
%buffer_address{0} = getelementptr ptr, ptr %buffers, i64 {0}
%buffer{0} = load ptr, ptr %buffer_address{0}
%data_address{0} = getelementptr i8, ptr %buffer{0}, i64 24
%data{0} = load ptr, ptr %data_address{0}"""

_registration_lock = threading.Lock()


def launch_kernel(
    source: KernelSource, block_count: int, thread_count: int, arrays: Mapping[str, Array]
) -> dict[str, Array]:
    """Run `block_count` blocks of `thread_count` threads; return the arrays updated in place.

    The kernel sees each array flattened in column-major order.
    """
    names = sorted(arrays)
    layouts = {name: tuple(reversed(range(array.ndim))) for name, array in arrays.items()}
    with _registration_lock:
        target_name = _register_kernel(source.text, 1 + len(names))
    call = jax.ffi.ffi_call(
        target_name,
        [jax.ShapeDtypeStruct.like(arrays[name]) for name in source.output_names],
        input_layouts=[(0,), *(layouts[name] for name in names)],
        output_layouts=[layouts[name] for name in source.output_names],
        input_output_aliases={
            1 + names.index(name): index for index, name in enumerate(source.output_names)
        },
    )
    counts = jnp.array([block_count, thread_count], np.int32)
    outputs = call(counts, *(arrays[name] for name in names))
    return dict(zip(source.output_names, outputs, strict=True))


def call_kernel(
    source: KernelSource, block_count: int, thread_count: int, arrays: Mapping[str, np.ndarray]
) -> None:
    """Run the kernel in this thread, on contiguous NumPy `arrays` that it updates in place."""
    counts = np.array([block_count, thread_count], np.int32)
    arguments = counts, *(arrays[name] for name in sorted(arrays))
    if block_count:
        _load_kernel(source.text, len(arguments))(*(each.ctypes.data for each in arguments))


@functools.cache
def _load_kernel(source_text: str, argument_count: int) -> Callable[..., None]:
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)
    return prototype(compile_module(source_text, KERNEL_NAME))


@functools.cache
def _register_kernel(source_text: str, argument_count: int) -> str:
    """Compile the kernel, and return the name of its FFI target."""
    handler = _HANDLER.format(
        handler=_HANDLER_NAME,
        kernel=KERNEL_NAME,
        loads="".join(map(_ARGUMENT_LOAD.format, range(argument_count))),
        arguments=", ".join(f"ptr %data{index}" for index in range(argument_count)),
    )
    address = ctypes.c_void_p(compile_module(source_text + handler, _HANDLER_NAME))
    target_name = f"lattice_flows_{hashlib.sha256(source_text.encode()).hexdigest()[:32]}"
    jax.ffi.register_ffi_target(target_name, jax.ffi.pycapsule(address), platform="cpu")
    return target_name
