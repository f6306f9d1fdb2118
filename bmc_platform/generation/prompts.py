"""From a request to token ids and back, for the engines that run a model themselves."""

from collections.abc import Sequence

from bmc_platform import models
from bmc_platform.data.framing import frame_of
from bmc_platform.data.records import BadRow
from bmc_platform.data.rendering import encode, end_of_turn_ids, prompt_ids, refuse_delimiters
from bmc_platform.data.templates import load_tokenizer
from bmc_platform.generation import engine_types
from bmc_platform.generation.requests import REASONING_END, REASONING_START, Completion, Request
from bmc_platform.generation.settings import GenerationSettings


class Prompts:
    """Made on the driver, where a wrong model or template shows at once, and sent to the workers."""

    def __init__(self, model: str, settings: GenerationSettings) -> None:
        from transformers import AutoConfig

        self._settings = settings
        self.tokenizer = load_tokenizer(model, settings.template)
        self.stop_ids = sorted(end_of_turn_ids(self.tokenizer))
        config = AutoConfig.from_pretrained(models.fetch(model, weights=False))
        self.context = engine_types.context_length(config, settings.context_length)
        self._reasons = any(
            word in str(self.tokenizer.chat_template).lower() for word in ("think", "reasoning")
        )
        # Some tokenizers count the marks around reasoning as special. Without them it would pass for answer.
        self._unwritten = {
            number
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.special
            and not (REASONING_START.match(token.content) or REASONING_END.match(token.content))
        }

    def encode(self, request: Request) -> engine_types.Request | Completion:
        """What to ask the engine, or the fault of a request that cannot be asked."""
        try:
            refuse_delimiters(
                frame_of(self.tokenizer), [*request.messages, {"content": request.prefix}], request.tools
            )
            ids = [*prompt_ids(self.tokenizer, request.messages, request.tools), *self._ids(request.prefix)]
        except BadRow as error:
            return Completion(request.row, fault="unfit", detail=f"The request cannot be rendered: {error}.")
        if len(ids) >= self.context:
            detail = f"The prompt has {len(ids):,} tokens, and the context holds {self.context:,}."
            return Completion(request.row, fault="too_long", detail=detail)
        limit = self._settings.max_tokens or request.token_limit(
            reasons=self._reasons, prompt_tokens=len(ids)
        )
        return engine_types.Request(
            ids,
            max_tokens=min(limit, self.context - len(ids)),
            temperature=self._settings.temperature or 0.0,
            seed=request.seed(self._settings.seed),
        )

    def decode(self, row: int, prefix: str, prompt_tokens: int, generated: Sequence[int]) -> Completion:
        """The whole answer, prefix included: some tokenizers drop the space that a text starts with."""
        stopped = len(generated) > 0 and generated[-1] in self.stop_ids
        ids = [*self._ids(prefix), *(generated[:-1] if stopped else generated)]
        written = [number for number in ids if number not in self._unwritten]
        text = self.tokenizer.decode(written, clean_up_tokenization_spaces=False)
        return Completion(row, text, not stopped, prompt_tokens, len(generated))

    def _ids(self, text: str) -> list[int]:
        return encode(self.tokenizer, [text])[0] if text else []
