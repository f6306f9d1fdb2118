"""A model for lm-eval that goes through our client, so that its requests are retried and resumed."""

from functools import partial
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from evals.asking import Asker, Entry, Job, Model
from evals.client import Client
from evals.errors import EndpointError, InputError

DEFAULT_TOKENS = 256  # what lm-eval's own back ends give a task that names no limit
MOST_STOP_STRINGS = 4  # what every server takes; the rest are applied to the text
PASSED_ON = ("top_p", "top_k", "min_p", "repetition_penalty")


class EndpointLM(TemplateLM):
    def __init__(
        self, asker: Asker, model: Model, title: str, tokenizer: Any, context: int, seed: int
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.context = context
        self.generated: list[Entry] = []
        self.token_limits: set[int] = set()
        self.truncated = 0  # prompts that lost their start to fit the context, as lm-eval does it
        self._seed = seed
        # A task's metrics cannot leave an item out, so one failure means no score.
        self._ask = partial(asker.all, model, title, most_failed=0)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return "tokenizer"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        jobs = []
        for _key, context, continuation in requests:
            ids = self._fitted(context + continuation, room=1)
            jobs.append(Job([ids, len(continuation)], partial(_likelihood, ids, len(continuation))))
        return [(entry["logprob"], entry["greedy"]) for entry in self._ask(jobs)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            [
                (None, *make_disjoint_window(window))
                for window in get_rolling_token_windows(
                    self.tok_encode(request.args[0]), self.prefix_token_id, self.context - 2, context_len=1
                )
            ]
            for request in requests
        ]
        scores = iter(self._loglikelihood_tokens([window for text in windows for window in text]))
        return [sum(next(scores)[0] for _ in text) for text in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        jobs = []
        for number, request in enumerate(requests):
            options = normalize_gen_kwargs(request.args[1], DEFAULT_TOKENS)
            limit, stops = options["max_gen_toks"], [stop for stop in options["until"] if stop]
            self.token_limits.add(limit)
            body = {
                "prompt": self._fitted(self.tok_encode(request.args[0]), room=limit),
                "max_tokens": limit,
                "temperature": options.get("temperature", 0),
                "stop": stops[:MOST_STOP_STRINGS] or None,
            }
            if body["temperature"]:
                body |= {"seed": self._seed + number} | {
                    key: options[key] for key in PASSED_ON if key in options
                }
            jobs.append(Job([body, stops], partial(_completion, body, stops)))
        entries = self._ask(jobs)
        self.generated += entries
        return [entry["response"] for entry in entries]

    def _fitted(self, ids: list[int], room: int) -> list[int]:
        if room >= self.context:
            raise InputError(f"{room} new tokens do not fit a context of {self.context}. Lower --max-tokens.")
        self.truncated += len(ids) + room > self.context
        return ids[room - self.context :]


async def _likelihood(ids: list[int], scored: int, client: Client) -> Entry:
    def read(answer: Any) -> Entry:
        logprobs = answer["choices"][0].get("logprobs") or {}
        span = slice(len(ids) - scored, len(ids))
        given = logprobs.get("token_logprobs") or []
        if len(given) < len(ids) or None in given[span]:
            raise EndpointError(
                f"{client.endpoint.url} returns no log-probabilities for the prompt (it ignores `echo`), "
                "and this task needs them. Leave out --endpoint to have the model served, or use vLLM."
            )
        pairs = zip(given[span], logprobs["top_logprobs"][span], strict=True)
        return {"logprob": sum(given[span]), "greedy": all(own >= max(top.values()) for own, top in pairs)}

    body = {"prompt": ids, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 1}
    return await client.post("/completions", body, read)


async def _completion(body: dict[str, Any], stops: list[str], client: Client) -> Entry:
    def read(answer: Any) -> Entry:
        choice = answer["choices"][0]
        text = whole = choice["text"] + ""  # a missing text raises, and is asked for again
        for stop in stops:
            text = text.partition(stop)[0]
        return {"response": text, "cut_off": choice.get("finish_reason") == "length" and text == whole}

    return await client.post("/completions", body, read)
