"""Machine code for this processor from LLVM IR, cached beside JAX's compiled programs."""

import contextlib
import hashlib
import zlib
from pathlib import Path

import jax
import numpy as np
from llvmlite import binding


def count_lanes(dtype: np.dtype) -> int:
    """The number of elements of `dtype` in this processor's widest vector register."""
    features = binding.get_host_cpu_features()
    return (64 if features.get("avx512f") else 32 if features.get("avx") else 16) // dtype.itemsize


def compile_module(text: str, function_name: str) -> int:
    """Load the module `text` until the process ends, and return the address of a function."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_default_triple().create_target_machine(*processor, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(text), machine)
    directory = jax.config.values["jax_compilation_cache_dir"]
    if directory and jax.config.values["jax_enable_compilation_cache"]:
        key = repr((binding.llvm_version_info, machine.triple, processor, text))
        path = Path(directory, f"{hashlib.sha256(key.encode()).hexdigest()}.kernel")
        engine.set_object_cache(lambda _, code: _write_code(path, code), lambda _: _read_code(path))
    engine.finalize_object()
    address = engine.get_function_address(function_name)
    # XLA may call the code until the process ends, so the engine that owns it is never freed.
    engine.detach()
    return address


def _write_code(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):
        path.write_bytes(zlib.compress(code))


def _read_code(path: Path) -> bytes | None:
    """zlib's checksum rejects an entry that is truncated, or that another job is still writing."""
    with contextlib.suppress(OSError, zlib.error):
        return zlib.decompress(path.read_bytes())
    return None
