"""From the body of a request to the token ids that an engine is asked to continue."""

from collections.abc import Iterable
from dataclasses import replace

from bmc_platform import models
from bmc_platform.data.framing import frame_of
from bmc_platform.data.messages import messages_of
from bmc_platform.data.rendering import encode, end_of_turn_ids, prompt_text, refuse_delimiters
from bmc_platform.data.templates import INSTRUCTION, load_tokenizer
from bmc_platform.errors import UserError
from bmc_platform.generation.engine_types import Request, Result, context_length, refusal
from bmc_platform.serving.protocol import MOST_SCORES, ApiError, ChatBody, CompletionBody

# A text with more for each token of the context cannot fit, and is not worth tokenizing to find out.
MOST_CHARACTERS_PER_TOKEN = 32


def error_of(result: Result, status: int) -> ApiError:
    if result.finish_reason == "too_long":
        return ApiError(400, str(result.error), "context_length_exceeded")
    return ApiError(status, str(result.error))


class Prompter:
    def __init__(self, model: str, template_text: str | None, length: int | None) -> None:
        from transformers import AutoConfig

        self._why_no_chat: str | None = None
        try:
            self.tokenizer = load_tokenizer(model, text=template_text)
        except UserError as error:
            if template_text:
                raise
            # A base model still gives completions.
            self.tokenizer, self._why_no_chat = load_tokenizer(model, INSTRUCTION), str(error)
        self.stop_ids = end_of_turn_ids(self.tokenizer)
        try:
            config = AutoConfig.from_pretrained(models.fetch(model, weights=False), trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"Its configuration does not load: {error}") from None
        self.context_length = context_length(config, length)
        self._vocabulary_size = config.get_text_config().vocab_size

    def requests(self, body: ChatBody | CompletionBody) -> list[Request]:
        """One for each choice, in order. Raises ApiError if any of them cannot run."""
        prompts: Iterable[list[int]]
        if isinstance(body, ChatBody):
            prompts = [self._encode(self._chat_text(body))]
            max_tokens = body.max_tokens or body.max_completion_tokens or self.context_length
            logprobs, prompt_logprobs = body.top_logprobs if body.logprobs else None, None
        else:
            prompts = (self._plain_ids(each) if isinstance(each, str) else each for each in body.prompt)
            max_tokens, logprobs = body.max_tokens, body.logprobs
            prompt_logprobs = logprobs if body.echo else None
        requests: list[Request] = []
        for ids in prompts:
            request = Request(
                ids,
                max_tokens,
                temperature=body.temperature,
                top_p=body.top_p,
                stop=[stop for stop in body.stop if stop],
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                logit_bias=body.logit_bias,
                presence_penalty=body.presence_penalty,
                frequency_penalty=body.frequency_penalty,
            )
            if refused := refusal(request, self.context_length, self._vocabulary_size):
                raise error_of(refused, 400)
            seeds = [None] * body.n if body.seed is None else range(body.seed, body.seed + body.n)
            requests += [replace(request, seed=seed) for seed in seeds]
        if (scores := sum(map(self._most_scores, requests))) > MOST_SCORES:
            message = (
                f"The reply could hold {scores} log-probabilities, and the limit is {MOST_SCORES}. "
                "Ask for fewer prompts, choices, tokens or alternatives."
            )
            raise ApiError(400, message, param="logprobs")
        return requests

    def _most_scores(self, request: Request) -> int:
        if request.logprobs is None:
            return 0
        read = len(request.prompt_ids)
        written = min(request.max_tokens, self.context_length - read)
        return (written + read * (request.prompt_logprobs is not None)) * (request.logprobs + 1)

    def _chat_text(self, body: ChatBody) -> str:
        if self._why_no_chat:
            raise ApiError(400, self._why_no_chat, "no_chat_template", "messages")
        try:
            messages = messages_of(body.messages, "user", "conversation")
            self._check_length(sum(len(message["content"]) for message in messages))
            refuse_delimiters(frame_of(self.tokenizer), messages)
            opening = messages.pop()["content"] if body.continue_final_message else ""
            return prompt_text(self.tokenizer, messages) + opening
        except UserError as error:
            message = f"The messages cannot be put in the chat template: {str(error).rstrip('.')}."
            raise ApiError(400, message, getattr(error, "reason", None), "messages") from None

    def _plain_ids(self, text: str) -> list[int]:
        self._check_length(len(text))
        start = self.tokenizer.bos_token
        return self.tokenizer.encode(
            text, add_special_tokens=not (start and text.startswith(start)), verbose=False
        )

    def _encode(self, text: str) -> list[int]:
        self._check_length(len(text))
        return encode(self.tokenizer, [text])[0]

    def _check_length(self, characters: int) -> None:
        if characters > MOST_CHARACTERS_PER_TOKEN * self.context_length:
            message = f"The prompt has {characters} characters: too many for {self.context_length} tokens."
            raise ApiError(400, message, "context_length_exceeded")
