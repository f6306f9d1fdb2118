"""transformers' continuous batching, with our pass through the model in place of its own.

transformers admits requests, cuts prompts into chunks, owns the paged cache, shares prefixes and pre-empts.
All that relies on its internals is in this file.
"""

from collections import deque
from contextlib import suppress
from typing import Any
from uuid import uuid4

import torch
from torch.overrides import TorchFunctionMode
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList, PreTrainedConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager, RequestState, scheduler

from bmc_platform.generation import engine_model
from bmc_platform.generation.engine_answer import Answer
from bmc_platform.generation.engine_attention import BLOCK, NAME, Batch, Piece
from bmc_platform.generation.engine_model import Shape

MOST_RUNNING = 64
MOST_RUNNING_ALONE = 4  # each has a cache of its own, whose size we do not know
TOKENS_PER_PASS = 512
# A pass over this few tokens takes as long as reading the weights does, so drafts up to it are free.
FREE_TOKENS = 16
# Blocks of finished requests are kept for later prompts, and would in time fill the whole cache.
MOST_IDLE_BLOCKS = 128


class SharingScheduler(scheduler.FIFOScheduler):
    """Only computed blocks can be shared, so a prompt waits while another computes its next block."""

    def _get_waiting_candidates(self) -> list[RequestState]:
        pages = self.cache.cache_allocators["full_attention"]
        reading = [state for state in self.active_requests.values() if state.remaining_prefill_tokens]
        first: dict[object, RequestState] = {}
        for state in reading + super()._get_waiting_candidates()[: self.max_requests_per_batch]:
            ids = state.initial_tokens
            end = (len(pages.match_prefix_blocks(ids)) + 1) * BLOCK
            first.setdefault(tuple(ids[:end]) if end < len(ids) else state.request_id, state)
        return [state for state in first.values() if state.request_id in self.waiting_requests]

    def clear_cancelled_requests(self) -> list[RequestState]:
        # After a pre-emption nothing is admitted until a request finishes, and ours all end by cancelling.
        if cancelled := super().clear_cancelled_requests():
            self.block_new_requests = False
        return cancelled


scheduler.SCHEDULER_MAPPING[NAME] = SharingScheduler


class Outline(torch.nn.Module):
    """The model as transformers sees it: full attention that, like flash attention, needs no mask."""

    def __init__(self, model: Any, layers: int, groups: int, width: int) -> None:
        super().__init__()
        self.dtype, self.device = model.dtype, model.device
        sizes = {"num_hidden_layers": layers, "num_attention_heads": groups, "hidden_size": groups * width}
        self.config = PreTrainedConfig.from_dict({**sizes, "vocab_size": 0, "attn_implementation": "flash"})

    def _get_logits_processor(self, _: GenerationConfig) -> LogitsProcessorList:
        return LogitsProcessorList()


class Unzeroed(TorchFunctionMode):
    """Zeroing the cache would take all of its memory at once. Our attention ignores unwritten slots."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raw = func is torch.zeros and (kwargs or {}).get("dtype") == torch.uint8
        return (torch.empty if raw else func)(*args, **kwargs or {})


class Batcher(ContinuousBatchingManager):
    """With no `shape`, each answer has a cache of the model's own, and transformers only gives the turns."""

    def __init__(self, model: Any, shape: Shape | None, max_length: int, cache_tokens: int | None) -> None:
        paged, running, shape = bool(shape), MOST_RUNNING if shape else MOST_RUNNING_ALONE, shape or (1, 1, 1)
        tokens = cache_tokens or running * (max_length + BLOCK)
        settings = ContinuousBatchingConfig(
            page_size=BLOCK,
            num_blocks=min(tokens, engine_model.affordable_tokens(model, shape)) // BLOCK + 1,
            max_memory_percent=1e3,  # transformers would hold even a CPU's cache to the size of a GPU
            max_batch_tokens=TOKENS_PER_PASS,
            max_requests_per_batch=running,
            scheduler_type=NAME,
            allow_block_sharing=paged,
            auto_switch_to_flash=False,
            max_blocks_per_request=0,
            use_cuda_graph=False,
            use_async_batching=False,
        )
        outline: Any = Outline(model, *shape)
        super().__init__(outline, GenerationConfig(), settings)
        with Unzeroed():
            self.warmup()
        processor: Any = self.batch_processor
        self._model, self._paged, self._cache = model, paged, processor.cache
        self._batch, self._pages = processor.inputs_and_outputs, self._cache.layer_to_allocator[0]
        self._cache.read_cache_limit = (
            0  # we copy no cache, so a shared prefix does not count for each reader
        )
        self._room = self._cache.num_blocks * BLOCK  # a request that outgrew it would end transformers' loop
        self._answers: dict[str, Answer] = {}
        self._scored: deque[Answer] = deque(maxlen=MOST_RUNNING)
        self.alive = True
        self.start()

    def add(self, answer: Answer) -> None:
        name = uuid4().hex
        self._answers[name] = answer
        answer.fit_in(self._room)
        if self.alive and not answer.future.done():
            self.add_request(answer.ids, name)
        answer.future.add_done_callback(lambda _: self.cancel_request(name))
        if not self.alive:
            answer.fail("error", "the engine has stopped")

    def cancel_request(self, request_id: str) -> None:
        super().cancel_request(request_id)
        self._answers.pop(request_id, None)

    def _run_generation_loop(self) -> None:
        try:
            with torch.inference_mode():
                super()._run_generation_loop()
        finally:
            self.alive = False
            for answer in self._answers.copy().values():
                answer.fail("error", "the engine has stopped")

    def _generation_step(self) -> None:
        if len(self._pages.ledger.cached_blocks) > MOST_IDLE_BLOCKS:
            self._cache.evict_cached_blocks()
        turns = [(turn, self._answers.get(turn.state.request_id)) for turn in self._batch.requests_in_batch]
        live = [(turn, answer) for turn, answer in turns if answer and (self._paged or turn.has_new_token)]
        self._run([(answer, self._piece(turn, answer)) for turn, answer in live])
        tokens = []
        for turn, answer in turns:
            if not answer or answer.failed:
                turn.complete_blocks = {}  # nothing may build on what this pass should have computed
                self.cancel_request(turn.state.request_id)
            if turn.has_new_token:
                # transformers takes one token from a pass, so we enter the accepted draft before it.
                *accepted, last = (answer and answer.ids[turn.state.position_offset :]) or [0]
                turn.state.generated_tokens += accepted
                turn.state.position_offset += len(accepted)
                tokens.append(last)
        self._batch.output_ids[0, : len(tokens)] = torch.tensor(tokens)

    def _piece(self, turn: Any, answer: Answer) -> Piece:
        """The tokens that transformers has scheduled, with a draft if the cache has room for one."""
        end = turn.state.position_offset
        if not self._paged:
            return answer.piece(end - 1 if answer.own_cache else 0, end, [])
        start, blocks = end - turn.query_length, self._pages.block_table[turn.state.request_id]
        if answer.scoring_prompt:
            if not answer.prompt_scores:
                answer.borrow_scores(self._scored, start)
                self._scored.append(answer)
            # The cache holds no scores, so shared tokens that have none go through the model again.
            while (scored := len(answer.prompt_scores)) < start - 1 and not answer.future.done():
                self._run([(answer, answer.piece(scored, min(scored + TOKENS_PER_PASS, start), blocks))])
            if scored < start:
                start -= 1  # its logits score the first token that is not shared
        free_guesses = min(4, FREE_TOKENS // max(1, len(self._answers)) // 2)
        draft = answer.draft(free_guesses) if turn.has_new_token else []
        if draft and not self._cache.can_store_request_tokens(turn.state, len(draft)):
            draft = []
        return answer.piece(start, end, blocks, draft)

    def _run(self, plan: list[tuple[Answer, Piece]]) -> None:
        """One pass, or else one for each piece, so that an error ends only the answer that caused it."""
        outputs = []
        if self._paged and len(plan) > 1:
            with suppress(Exception):
                outputs = self._forward(*(piece for _, piece in plan))
        for index, (answer, piece) in enumerate(plan):
            try:
                if self._paged:
                    answer.advance(piece, outputs[index] if outputs else self._forward(piece)[0])
                else:
                    answer.advance(piece, engine_model.forward_alone(self._model, piece, answer.own_cache))
                answer.fit_in(self._room)
            except Exception as error:
                answer.fail("error", f"{type(error).__name__}: {error}")

    def _forward(self, *pieces: Piece) -> list[torch.Tensor]:
        stride = self._pages.block_physical_stride // BLOCK
        batch = Batch(pieces, self._pages.get_cache_for_block_table, stride, self.model.device)
        return engine_model.forward_together(self._model, batch)
