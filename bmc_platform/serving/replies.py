"""An engine's results as OpenAI's completions, chat completions and their chunks."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from bmc_platform.generation.engine_types import Request, Result, Score
from bmc_platform.serving.protocol import ChatBody, CompletionBody

Json = dict[str, Any]
IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece shows a token's leading space only after another token.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self.utf8, self.token = cache(self._utf8), cache(self._token)

    def text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _utf8(self, token: int) -> bytes:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        text = self.text([*self._anchor, token]).removeprefix(self.text(self._anchor))
        if "\ufffd" in text:  # a part of a character, whose bytes only its name in the vocabulary shows
            name = self._tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch("<0x(..)>", name):
                return bytes.fromhex(byte[1])
            values = {letter: value for value, letter in bytes_to_unicode().items()}
            if values.keys() >= set(name):
                return bytes(values[letter] for letter in name)
        return text.encode()

    def _token(self, token: int) -> str:
        try:
            return self.utf8(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.utf8(token))

    def characters(self, token: int) -> int:
        """How many begin in the token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.utf8(token))


class Reply:
    """The answer to one body, whole or in chunks."""

    def __init__(self, body: ChatBody | CompletionBody, requests: list[Request], speller: Speller) -> None:
        self._body, self._requests, self._speller = body, requests, speller
        self._head = {
            "id": ("chatcmpl-" if body.is_chat else "cmpl-") + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": body.model,
        }
        self._offsets: Counter[int] = Counter()  # characters so far, by choice

    def whole(self, results: list[Result]) -> Json:
        choices = []
        for index, result in enumerate(results):
            content: Json = {"message": {"role": "assistant", "content": result.text}}
            if not self._body.is_chat:
                content = {"text": self._echo(index) + result.text}
            scores = result.logprobs
            if self._requests[index].prompt_logprobs is not None:
                first = Score(self._requests[index].prompt_ids[0], 0.0, [])
                scores = [first, *result.prompt_logprobs, *scores]
            choices.append(self._choice(index, content, scores, result.finish_reason))
        kind = "chat.completion" if self._body.is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage(results)}

    def opening_chunk(self, index: int) -> Json:
        role = {"delta": {"role": "assistant", "content": ""}}
        return self._chunk([self._choice(index, role if self._body.is_chat else {"text": self._echo(index)})])

    def chunk(self, index: int, text: str, scores: Sequence[Score], finish_reason: str | None = None) -> Json:
        content = {"delta": {"content": text}} if self._body.is_chat else {"text": text}
        return self._chunk([self._choice(index, content, scores, finish_reason)])

    def usage_chunk(self, results: list[Result]) -> Json:
        return self._chunk([]) | {"usage": self._usage(results)}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._body.is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _echo(self, index: int) -> str:
        if isinstance(self._body, ChatBody) or not self._body.echo:
            return ""
        prompt = self._body.prompt[index // self._body.n]
        return prompt if isinstance(prompt, str) else self._speller.text(prompt)

    def _usage(self, results: list[Result]) -> Json:
        read = sum(result.prompt_tokens for result in results[:: self._body.n])
        written = sum(result.completion_tokens for result in results)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _choice(
        self, index: int, content: Json, scores: Sequence[Score] = (), finish_reason: str | None = None
    ) -> Json:
        logprobs = None
        if scores and self._body.is_chat:
            logprobs = {"content": [self._chat_score(score) for score in scores]}
        elif scores:
            logprobs = self._completion_scores(index, scores)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _chat_score(self, score: Score) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text, utf8 = self._speller.token(token), list(self._speller.utf8(token))
            return {"token": text, "logprob": max(logprob, IMPOSSIBLE), "bytes": utf8}

        return entry(score.token_id, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}

    def _completion_scores(self, index: int, scores: Sequence[Score]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for score in scores:
            top: dict[str, float] = {}
            for token, logprob in [*score.top, (score.token_id, score.logprob)]:
                top.setdefault(self._speller.token(token), max(logprob, IMPOSSIBLE))
            columns["tokens"].append(self._speller.token(score.token_id))
            columns["token_logprobs"].append(max(score.logprob, IMPOSSIBLE))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += self._speller.characters(score.token_id)
        if self._requests[index].prompt_logprobs is not None:
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None  # nothing predicts the first
        return columns
