"""One core's speed against its compute and bandwidth limits. Pin it with `taskset -c 0`.

Operations are counted in the program as written. An exponential, a root or a step of the random
generator counts as one, so the limit is optimistic. The core's peak is that of a BLAS product.
"""

import math
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.commands import print_row
from benchmarks.costs import BYTES_PER_SITE, THEORIES, measure_site_nanoseconds, train_default_model
from benchmarks.heatbath import SPEED_CASES, measure_link_update_rate
from gauge.actions import WilsonAction
from gauge.groups import GROUPS
from gauge.heatbath import HeatBath, cpu_pass
from gauge.heatbath.link_thread import LinkThread, PassKind
from gauge.heatbath.update import LinkUpdate
from lattice_flows import TrainedModel
from lattice_flows.sampling.proposals import draw_proposals
from lattice_flows.targets.builders import build_target

ARITHMETIC_PRIMITIVES = {
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "abs",
    "max",
    "min",
    "integer_pow",
    "square",
}
ARITHMETIC_PRIMITIVES |= {"sqrt", "exp", "expm1", "log", "log1p", "tanh", "atan2", "round", "floor"}
ARITHMETIC_PRIMITIVES |= {"and", "or", "xor", "shift_left", "shift_right_logical", "select_n"}
BATCH_SIZE = 64


def count_operations(jaxpr: Any) -> int:
    """Return the number of real arithmetic operations in `jaxpr`."""
    return sum(map(count_equation_operations, jaxpr.eqns))


def count_equation_operations(equation: Any) -> int:
    """Return the number of real arithmetic operations in one `equation` of a jaxpr."""
    name, (result, *_) = equation.primitive.name, [each.aval for each in equation.outvars]
    if name in ("while", "cond"):
        raise ValueError(f"cannot count the operations of the primitive {name}")
    if inner_jaxpr := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
        return equation.params.get("length", 1) * count_operations(inner_jaxpr)
    if name == "dot_general":
        contracted_axes = equation.params["dimension_numbers"][0][0]
        return (
            2
            * result.size
            * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
        )
    if name == "reduce_sum":
        return equation.invars[0].aval.size
    real_operation_count = (6 if name == "mul" else 2) if result.dtype.kind == "c" else 1
    return real_operation_count * result.size * (name in ARITHMETIC_PRIMITIVES)


def measure_min_seconds(function: Callable[[], object]) -> float:
    """Return the shortest wall time of five calls of `function`."""
    times = []
    for _ in range(5):
        start_time = time.monotonic()
        function()
        times.append(time.monotonic() - start_time)
    return min(times)


def measure_peak_operation_rate(dtype: str) -> float:
    """Return the operations per nanosecond of a matrix product in `dtype`."""
    matrix = np.ones((1500, 1500), dtype)
    return 2 * len(matrix) ** 3 / measure_min_seconds(lambda: matrix @ matrix) / 1e9


def measure_peak_bandwidth() -> float:
    """Return the bytes read or written per nanosecond, in a copy far larger than the cache."""
    source, copy = np.ones((2, 1 << 26))
    return 2 * source.nbytes / measure_min_seconds(lambda: np.copyto(copy, source)) / 1e9


def count_flow_work(work_directory: Path, group: str) -> tuple[float, float]:
    """Return operations and bytes per site. Links are written once, and the action reads them."""
    model = TrainedModel(train_default_model(work_directory, group))
    draw = partial(draw_proposals, model.flow, build_target(model.config), 1)
    count = count_operations(jax.make_jaxpr(draw)(np.arange(BATCH_SIZE)))
    return count / BATCH_SIZE / model.config.site_count, 2 * BYTES_PER_SITE[group]


def count_sweep_work(heatbath: HeatBath, dtype: str) -> tuple[float, float]:
    """Return floating-point operations and bytes per update. A pass moves a link twice."""
    update, counts = LinkUpdate.from_action(heatbath.action), []
    for kind in (PassKind.HEAT_BATH, PassKind.OVER_RELAXATION):
        source = cpu_pass.emit_pass_kernel(LinkThread(update, np.dtype(dtype), kind))
        counts.append(len(re.findall(r"= f(?:add|sub|mul|div) |@llvm\.sqrt", source.text)))
    link_bytes = 2 * update.representation.entry_count * np.dtype(dtype).itemsize
    return float(np.average(counts, weights=(1, heatbath.over_relaxations))), 2 * link_bytes


def main(work_directory: Path) -> None:
    peak_rates = {dtype: measure_peak_operation_rate(dtype) for dtype in ("float32", "float64")}
    bandwidth = measure_peak_bandwidth()
    print(
        f"Per ns: {bandwidth:.0f} bytes; operations", {k: round(v) for k, v in peak_rates.items()}
    )
    print_row("work", "operations", "bytes", "minimum ns", "measured ns", "fraction of the limit")

    def print_comparison(
        label: str, counts: tuple[float, float], dtype: str, measured: float
    ) -> None:
        min_nanoseconds = counts[0] / peak_rates[dtype], counts[1] / bandwidth
        cells = *(f"{each:.0f}" for each in counts), "{:.1f}; {:.1f}".format(*min_nanoseconds)
        print_row(label, *cells, f"{measured:.0f}", f"{max(min_nanoseconds) / measured:.0%}")

    for group in THEORIES:
        measured = measure_site_nanoseconds(work_directory, group, 16)[1]
        print_comparison(
            f"{group} flow, a site of 16²",
            count_flow_work(work_directory, group),
            "float64",
            measured,
        )
    for group, beta, lattice, chain_count, dtype in SPEED_CASES:
        heatbath = HeatBath(WilsonAction(GROUPS[group], lattice, beta), dtype=dtype)
        measured = 1e9 / measure_link_update_rate(heatbath, chain_count)
        print_comparison(
            f"{group} link update, {dtype}",
            count_sweep_work(heatbath, dtype),
            dtype,
            measured,
        )


if __name__ == "__main__":
    with jax.enable_x64(True), tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
