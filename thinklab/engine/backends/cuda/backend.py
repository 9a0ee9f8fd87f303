"""The tuned back end. A decode step is one graph, and a burst of them runs with no word from the host."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy
import ml_dtypes
import numpy as np

from thinklab.engine import fp8
from thinklab.engine.backends.cuda import packed
from thinklab.engine.backends.cuda.cache import KvCache, tokens_in
from thinklab.engine.backends.cuda.draft_plan import DraftPlanner, Room
from thinklab.engine.backends.cuda.drafting import accept_drafts, draft, place_drafts
from thinklab.engine.backends.cuda.inputs import HISTORY, Shape, StepBuffers
from thinklab.engine.backends.cuda.operations import CudaOperations, Workspace
from thinklab.engine.backends.cuda.sampling import Penalizer, Scoring, sample
from thinklab.engine.backends.cuda.stateful import StatefulLayers, state_bytes
from thinklab.engine.config import ModelConfig, Tensors
from thinklab.engine.decoder import forward
from thinklab.engine.drafts import USUAL_DRAFTS
from thinklab.engine.mxfp4 import Mxfp4
from thinklab.engine.options import EngineOptions, check_weights_fit, gpu_index
from thinklab.engine.states import rows_that_fit
from thinklab.engine.step import PAGE, LimitIds, Step, StepResult
from thinklab.engine.weights import load_weights
from thinklab.errors import BackendError
from thinklab.ops.kernels import ceil_div, load_kernel
from thinklab.ops.limit import LimitTokens, limit_prechecked, speculate_limit_prechecked

_ROWS, _TOKENS, _BURST = 512, 8192, 32
_MEMORY_FRACTION = 0.9
_RESERVE_BYTES = 512 << 20  # for graphs, compiled kernels and what cuBLAS loads as it goes
# A full step's buffers take up to 3 GB. With less than the first of these beside the weights, steps are smaller.
_ROOMY_BYTES, _LEAST_BUFFER_BYTES = 8 << 30, 128 << 20
_IDLE_SHARE = 0.05  # of the GPU's memory: an idle model gives back a cache that is larger


class CudaBackend:
    name = "cuda"
    dtype = "bfloat16"

    @staticmethod
    def memory_bytes(config: ModelConfig, cache_tokens: int = 0) -> int:
        return packed.weight_bytes(config) + 2 * cache_tokens * config.kv_values_per_token

    @classmethod
    def check_fit(cls, config: ModelConfig, options: EngineOptions) -> None:
        gc.collect()  # a model that a notebook has dropped may still be waiting for this
        with cupy.cuda.Device(gpu_index(options.device)):
            unpacked = 4 * config.intermediate * config.hidden if fp8.can_stay(config) else 0  # for cuBLAS
            beside = _LEAST_BUFFER_BYTES + unpacked + state_bytes(config, 1)
            check_weights_fit(cls.memory_bytes(config), _allowance(options) - beside, "the GPU")

    def __init__(self, config: ModelConfig, tensors: Tensors, limit_ids: LimitIds, options: EngineOptions) -> None:
        self.limit_ids = limit_ids
        self._uploaded_ids: LimitIds | None = None
        self._config = config
        self._gpu = cupy.cuda.Device(gpu_index(options.device))
        self.device = cupy.cuda.runtime.getDeviceProperties(self._gpu.id)["name"].decode()
        with self._gpu:
            allowance, free = _allowance(options), self._gpu.mem_info[0]
            self._stream = cupy.cuda.Stream(non_blocking=True)
        spare = allowance - self.memory_bytes(config)
        share = next((each for each in (1, 2, 4, 8, 16) if each * spare >= _ROOMY_BYTES), 32)
        rows, tokens = options.batch(_ROWS // share, _TOKENS // share)
        drafts = USUAL_DRAFTS if options.speculative_tokens is None else options.speculative_tokens
        try:
            with self._on_gpu():
                self._weights = load_weights(config, tensors, _upload, upload_float32=_upload_float32)
                self._buffers = StepBuffers(config, rows, tokens, 1 + drafts, options.context, options.deterministic)
                self._space = Workspace(config, self._buffers, self._stream)
                self._penalizer = Penalizer(self._buffers.rows)
                self._stream.synchronize()
        except (cupy.cuda.runtime.CUDARuntimeError, MemoryError) as error:
            raise BackendError(
                f"the model could not be put on the GPU ({error}): free its memory, or lower max_num_seqs"
            ) from None
        left = allowance - (free - self._gpu.mem_info[0])
        if config.stateful_layers:
            rows = rows_that_fit(
                rows, options.max_num_seqs, left, partial(state_bytes, config), 2 * config.kv_values_per_token
            )
        states = state_bytes(config, rows)
        affordable = tokens_in(left - states, config)
        self.capacity = options.capacity(
            rows, tokens, _BURST, wanted=affordable, affordable=affordable, drafts=drafts, state_bytes=states
        )
        always = options.speculative_tokens is not None
        self._planner = DraftPlanner(config, 1 + drafts, self._buffers.draws, options.deterministic, always)
        self._fewest_pages = ceil_div(options.context, PAGE)
        self._graphs: dict[Shape, Any] = {}
        self._seen: set[Shape] = set()
        self.recover(self.capacity.pages)

    def logits(self, step: Step) -> np.ndarray:
        with self._on_gpu():
            return self._forward(self._upload(step))[: len(step.lengths)].get()

    def start(self, step: Step) -> Callable[[], StepResult]:
        with self._on_gpu():
            shape = self._upload(step, self._planner.choose(step, self._buffers.bucket(len(step.lengths))))
            kernels = shape._replace(decode_work=0)  # that sizes a grid, but calls for no other kernel
            # With drafts, a pass gives about two tokens. One that finds every row ended would cost nearly as much.
            passes = min(step.burst, ceil_div(int(step.remaining.max()), min(shape.width, 2)))
            for _ in range(passes):
                if kernels in self._seen:
                    self._graph(shape).launch(self._stream)
                else:
                    self._step(shape)  # the first run also compiles and loads what a capture could not
                    self._seen |= set() if shape.prefill_tokens else {kernels}

        def wait() -> StepResult:
            with self._on_gpu():
                return self._buffers.download(len(step.lengths), self._stream, shape)

        return wait

    def recover(self, pages: int) -> None:
        with self._on_gpu():
            self._stream.synchronize()
            self._graphs.clear()
            self._cache = KvCache(self._config, pages)
            self._states = StatefulLayers(self._config, self.capacity.rows, self._space.launch, self._buffers.device)

    def pages_that_fit(self) -> int:
        promised = self.capacity.state_bytes - self._states.nbytes
        free = self._gpu.mem_info[0] + self._cache.nbytes - promised - _RESERVE_BYTES // 2
        return min(max(tokens_in(free, self._config) // PAGE, self._fewest_pages), self.capacity.pages)

    def holds_much_memory(self) -> bool:
        return self._cache.nbytes + self._states.nbytes > _IDLE_SHARE * self._gpu.mem_info[1]

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        with self._gpu, self._stream, cupy.cuda.using_allocator(_allocate):
            yield

    def _upload(self, step: Step, room: Room | None = None) -> Shape:
        if (ids := self.limit_ids) != self._uploaded_ids:
            self._eos, self._inject = (cupy.asarray(each, np.int64, blocking=True) for each in (ids.eos, ids.inject))
            self._uploaded_ids = ids
            self._graphs.clear()
        if self._cache.reserve(int(step.page_table.max()) + 1):
            self._graphs.clear()
        if step.states and self._states.reserve(step.states):
            self._graphs.clear()
        if step.penalties and self._penalizer.upload(step.penalties):
            self._graphs.clear()
        shape = self._buffers.upload(step, self._stream, room)
        size = shape.draws * self._config.vocabulary_size
        if shape.scored and shape.penalized and self._penalizer.reserve_copy(size):
            self._graphs.clear()
        return shape

    def _graph(self, shape: Shape) -> Any:
        if shape not in self._graphs:
            self._stream.begin_capture()
            try:
                self._step(shape)
            finally:
                graph = self._stream.end_capture()
            self._graphs[shape] = graph
        return self._graphs[shape]

    def _forward(self, shape: Shape) -> Any:
        operations = CudaOperations(self._config, self._space, self._buffers.device, self._cache, self._states, shape)
        return forward(operations, self._weights)

    def _step(self, shape: Shape) -> None:
        launch, on, rows, width = self._space.launch, self._buffers.device, shape.rows, shape.width
        if width > 1:
            draft(launch, on, self._cache.tokens, shape, branching=self._planner.branching)
            place_drafts(launch, on, shape)
        logits = own_logits = self._forward(shape)
        places = on.places if width > 1 else None
        if shape.penalized:
            own_logits = self._penalizer.copied(logits[: shape.draws]) if shape.scored else None
            recent = on.stop_flags, on.counts, on.drawn_history, on.drafts, places, on.skips
            self._penalizer(launch, logits, shape.draws, width, *recent, history=HISTORY)
        settings = on.temperature, on.top_k, on.top_p, on.min_p, on.seeds, on.sample_positions, on.stop_flags
        drawn = on.sampled, on.next_tokens
        scoring = Scoring(own_logits, on.counts, on.score_history, HISTORY) if shape.scored else None
        sample(launch, logits, shape.draws, width, *settings, *drawn, places, on.skips, scoring=scoring)

        limits = self._buffers.limit_rows(rows)
        ids = LimitTokens(self._eos, self._inject, self.limit_ids.think_end, self.limit_ids.decode_role)
        if width == 1:
            limit_prechecked(on.next_tokens[:rows], limits, ids)
        else:
            accept_drafts(launch, on, self._cache, self._eos, shape)
            speculate_limit_prechecked(on.next_tokens[: rows * width].reshape(rows, width), on.accept_num, limits, ids)

        results = on.counts, on.draft_counts, on.drawn_history
        state = on.stop_flags, on.step_idx, on.tokens, on.token_rows, on.positions, on.sample_positions, on.rows
        inputs = *drawn, on.accept_num, on.remaining, on.pauses, self._eos
        sizes = len(self._eos), self.limit_ids.think_end, rows, width, HISTORY
        launch(load_kernel("advance"), (ceil_div(rows, 128),), 128, *inputs, *results, *state, on.states_at, *sizes)


def _allowance(options: EngineOptions) -> int:
    """The bytes that a model may take on the current GPU."""
    free, total = cupy.cuda.runtime.memGetInfo()
    return int(min(free, total * (options.gpu_memory_fraction or _MEMORY_FRACTION))) - _RESERVE_BYTES


def _allocate(size: int) -> Any:
    """Bypasses CuPy's pool, so that the memory returns to the system with the model."""
    return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)


def _upload(array: Any) -> Any:
    if isinstance(array, Mxfp4):
        return packed.pack_mxfp4(cupy.asarray(array.codes, blocking=True), cupy.asarray(array.exponents, blocking=True))
    if fp8.is_fp8(array):
        return packed.pack_fp8(cupy.asarray(array, blocking=True))
    if isinstance(array, np.ndarray):
        array = np.ascontiguousarray(array, ml_dtypes.bfloat16)
        return cupy.asarray(array.view(np.uint16), blocking=True).view(ml_dtypes.bfloat16)
    return array  # already on the GPU


def _upload_float32(array: np.ndarray) -> Any:
    return cupy.asarray(np.ascontiguousarray(array, np.float32), blocking=True)
