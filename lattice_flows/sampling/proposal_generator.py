"""Generation of proposals by index on this rank's devices."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from lattice_flows.runtime.devices import (
    DEVICE_AXIS,
    REPLICATED,
    compile_sharded_function,
    create_local_mesh,
    replicate_arrays,
)
from lattice_flows.sampling.proposals import (
    compute_table_log_weights,
    draw_proposals,
    export_points,
    get_stored_row_spec,
    list_column_names,
)
from lattice_flows.targets.target import Target

# Total `proposal_cost` per batch: about the size of a core's cache, or enough to saturate a GPU.
_CPU_BATCH_WORK, _GPU_BATCH_WORK = 1 << 19, 1 << 26
_PREFETCH_CALL_COUNT, _LANE_COUNT = 2, 8
# Up to this multiple of _CPU_BATCH_WORK, full SIMD lanes gain more than the cache misses cost.
_MAX_BATCH_WORK_FACTOR = 3
_CPU_ITERATION_WORK, _CPU_MEMORY_WORK = 1 << 23, 1 << 26
_ROW_PARTITION, _TABLE_PARTITION = PartitionSpec(DEVICE_AXIS), PartitionSpec(None, DEVICE_AXIS)


class ProposalGenerator:
    """Draws `batch_size` proposals of `flow` per call, sharded across the local devices."""

    def __init__(self, flow: Any, target: Target, steps_per_draw: int = 1) -> None:
        """`steps_per_draw` is the step count of an annealed path, or 1 for a flow."""
        is_cpu = jax.default_backend() == "cpu"
        # On a small lattice, the table of a long array is larger than the links.
        proposal_cost = max(target.proposal_cost, len(list_column_names(target)))
        # CPU devices share one memory, so large lattices use fewer of them.
        mesh = create_local_mesh(
            _CPU_MEMORY_WORK // proposal_cost if is_cpu else jax.local_device_count()
        )
        capacity = (_CPU_BATCH_WORK if is_cpu else _GPU_BATCH_WORK) // proposal_cost
        max_work = (
            _MAX_BATCH_WORK_FACTOR * _CPU_BATCH_WORK
            if steps_per_draw == 1
            else _CPU_MEMORY_WORK // mesh.size
        )
        if _LANE_COUNT * proposal_cost <= max_work:
            capacity = max(capacity, _LANE_COUNT)
        # The batch is the innermost axis: it vectorises when long, and is eliminated at size 1.
        # Only a power of two leaves no remainder, whose lanes would round differently.
        self.batch_size = mesh.size * (
            1 << capacity.bit_length() - 1 if capacity >= _LANE_COUNT else 1
        )
        # A GPU executes its queue while the host gathers an iteration's tables, so the queue holds
        # one iteration. On a CPU the two share the cores, and long iterations have less overhead.
        call_count = (
            _CPU_ITERATION_WORK * mesh.size // (self.batch_size * proposal_cost)
            if is_cpu
            else _PREFETCH_CALL_COUNT
        )
        self.calls_per_iteration = call_count // steps_per_draw
        self.row_spec = get_stored_row_spec(target)
        weights, structure = jax.tree.flatten(flow)
        self._weights, self._target = replicate_arrays((weights, target), mesh)
        field_spec, *_ = jax.tree.leaves(target.infer_output_shape(lambda points: points))
        field_partition = PartitionSpec(*[None] * (field_spec.ndim - 1), DEVICE_AXIS)
        self._field_sharding = NamedSharding(mesh, field_partition)
        cache_key = jax.tree.structure(target), field_partition, mesh
        self._draw_batch = _compile_draw(structure, *cache_key)
        self._export_batch = _compile_export(*cache_key)

    def lower_programs(self, *, stores_rows: bool) -> list[Lowered]:
        """Lower the batch programs, which serve any weights of this flow's structure."""
        indices = np.arange(self.batch_size)
        draw_program = self._draw_batch.lower(self._weights, self._target, 0, indices)
        if not stores_rows:
            return [draw_program]
        points = jax.tree.map(
            lambda spec: jax.ShapeDtypeStruct(
                spec.shape, spec.dtype, sharding=self._field_sharding
            ),
            draw_program.out_info[0],
        )
        return [draw_program, self._export_batch.lower(self._target, points, 0, indices)]

    def generate_tables(self, seed: int, start_indices: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield the `draw_proposals` table `[column, batch_size]` from each of `start_indices`."""
        results = (
            self._draw_batch(
                self._weights, self._target, seed, start_index + np.arange(self.batch_size)
            )[1]
            for start_index in start_indices
        )
        return map(np.asarray, _prefetch_results(results))

    def generate_stored_batches(
        self, seed: int, batches: Iterable[np.ndarray]
    ) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """For each array of indices in `batches`, yield the stored rows by device and the table."""

        def dispatch_batch(indices: np.ndarray) -> tuple[Array, Array]:
            links, table = self._draw_batch(self._weights, self._target, seed, indices)
            return self._export_batch(self._target, links, seed, indices), table

        for rows, table in _prefetch_results(map(dispatch_batch, batches)):
            shards = sorted(rows.addressable_shards, key=lambda shard: shard.index[0].start)
            yield [np.asarray(shard.data) for shard in shards], np.asarray(table)

    def generate_configurations(
        self, seed: int, indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the proposals at `indices` in the stored layout `[row, …]`, and log w `[row]`."""
        links = np.empty((len(indices), *self.row_spec.shape), self.row_spec.dtype)
        log_weights = np.empty(len(indices))
        batch_slices = [
            slice(start, start + self.batch_size)
            for start in range(0, len(indices), self.batch_size)
        ]
        batches = (np.resize(indices[batch_slice], self.batch_size) for batch_slice in batch_slices)
        for batch_slice, (device_rows, table) in zip(
            batch_slices, self.generate_stored_batches(seed, batches), strict=True
        ):
            row_count, rows = len(indices[batch_slice]), np.concatenate(device_rows)
            links[batch_slice], log_weights[batch_slice] = (
                rows[:row_count],
                compute_table_log_weights(table)[:row_count],
            )
        return links, log_weights


@functools.lru_cache(maxsize=8)
def _compile_draw(
    flow_structure: Any, target_structure: Any, field_partition: PartitionSpec, mesh: Mesh
) -> Any:
    """Shard `draw_proposals` over `mesh`, for any weights and any target of these structures."""

    def draw_batch(
        weights: list[Array], target: Target, seed: Array, indices: Array
    ) -> tuple[Any, Array]:
        return draw_proposals(flow_structure.unflatten(weights), target, seed, indices)

    input_partitions = REPLICATED, REPLICATED, REPLICATED, _ROW_PARTITION
    return compile_sharded_function(
        mesh, draw_batch, input_partitions, (field_partition, _TABLE_PARTITION)
    )


@functools.lru_cache(maxsize=8)
def _compile_export(target_structure: Any, field_partition: PartitionSpec, mesh: Mesh) -> Any:
    """Shard `export_points` over `mesh`, for any target of `target_structure`."""
    input_partitions = REPLICATED, field_partition, REPLICATED, _ROW_PARTITION
    return compile_sharded_function(mesh, export_points, input_partitions, _ROW_PARTITION)


def _prefetch_results(results: Iterator[Any]) -> Iterator[Any]:
    """Dispatch ahead of the consumer, so that devices compute while the host reads a result."""
    queue: deque[Any] = deque()
    for result in results:
        queue.append(result)
        if len(queue) > _PREFETCH_CALL_COUNT:
            yield queue.popleft()
    yield from queue
