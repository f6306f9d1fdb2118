"""From one row's fields to a pair, a conversation or a question."""

import re
from typing import Any

from rapidfuzz.distance import Prefix

from bmc_platform import storage
from bmc_platform.data.answers import final_answer, gold_answer
from bmc_platform.data.layout import Layout, repeats_prompt
from bmc_platform.data.messages import (
    decoded,
    is_blank,
    is_transcript,
    messages_of,
    text_of,
    tools_of,
    transcript_messages,
)
from bmc_platform.data.records import (
    FORMAT_KEY,
    PAIR_FORMAT,
    BadRow,
    Conversation,
    Message,
    Pair,
    Question,
    Span,
)

Fields = dict[str, Any]

LAST_SENTENCE_END = re.compile(r".*(?:\n|[.?!:]\s)", re.DOTALL)
LAST_SPACE = re.compile(r".*\s", re.DOTALL)


def pair_of(number: int, fields: Fields, row: dict[str, Any], layout: Layout) -> Pair:
    if FORMAT_KEY in row:
        storage.check_format("This file of pairs", row[FORMAT_KEY], PAIR_FORMAT)
    fields = _with_plain_responses(fields, layout)
    chosen, rejected = (_response(fields, side) for side in ("chosen", "rejected"))
    if chosen[:-1] != rejected[:-1]:
        raise BadRow("differ_before_last_turn")
    prompt = _prompt(fields, chosen[:-1], [chosen[-1], rejected[-1]])
    _check_prompt(prompt)
    _check_responses(chosen[-1], rejected[-1])
    answer = gold_answer(fields.get("answer"))
    return Pair(number, prompt, chosen[-1:], rejected[-1:], _tools(fields), answer, **_stored_fields(row))


def conversation_of(number: int, fields: Fields, row: dict[str, Any], layout: Layout) -> Conversation:
    messages = _conversation(fields["messages"]) if "messages" in fields else []
    has_reply = any(message["role"] == "assistant" for message in messages)
    if has_reply and (messages[-1]["role"] == "assistant" or not fields.keys() & {"response", "chosen"}):
        messages = _with_system(fields, messages)
    else:
        source = next((field for field in ("response", "chosen", "answer") if field in fields), "response")
        if isinstance(fields.get("answer"), bool):
            fields = fields | {"answer": str(fields["answer"])}
        fields = _with_plain_responses(fields, layout)
        reply = _response(fields, source)
        messages = _prompt(fields, reply[:-1], []) + reply[-1:]
    # Nothing is learnt from turns after the last reply.
    while messages[-1]["role"] != "assistant":
        messages.pop()
    first_reply = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
    if first_reply == len(messages) - 1 or not any(message["role"] == "user" for message in messages):
        _check_prompt(messages[:-1])
    if any(message["role"] == "assistant" and is_blank(message) for message in messages):
        raise BadRow("empty_response")
    return Conversation(number, messages, _tools(fields))


def question_of(number: int, fields: Fields, row: dict[str, Any], layout: Layout) -> Question:
    *prompt, reply = conversation_of(number, fields, row, layout).messages
    if not reply["content"].strip():
        raise BadRow("empty_response")
    return Question(
        number, prompt, reply["content"], gold_answer(fields.get("answer")) or final_answer(reply["content"])
    )


def request_of(number: int, fields: Fields, row: dict[str, Any], layout: Layout) -> tuple[int, list[Message]]:
    """The turns before the row's last response, if it has one at all."""
    if not fields.keys() & {"prompt", "messages"}:
        fields = _with_plain_responses(fields, Layout("", hides_prompt=True))
    repeated = _response(fields, "chosen")[:-1] if "chosen" in fields else []
    turns = _conversation(fields["messages"]) if "messages" in fields else []
    if turns and turns[-1]["role"] == "assistant":
        prompt = _with_system(fields, turns[:-1])
    else:
        prompt = _prompt(fields, repeated, [])
    _check_prompt(prompt)
    return number, prompt


def user_texts_of(number: int, fields: Fields, row: dict[str, Any], layout: Layout) -> tuple[int, list[str]]:
    """Whatever a user says in the row. Its responses need not be usable."""
    messages = _conversation(fields["messages"]) if "messages" in fields else []
    if "prompt" in fields:
        messages += _written_prompt(fields)
    elif isinstance(text := fields.get("chosen"), str) and not (messages or is_transcript(text)):
        messages = _written_prompt(_with_plain_responses(fields, Layout("", hides_prompt=True)))
    for side in ("chosen", "rejected"):
        if isinstance(fields.get(side), list) or is_transcript(fields.get(side)):
            messages += _conversation(fields[side])
    texts = list(dict.fromkeys(message["content"] for message in messages if message["role"] == "user"))
    if not texts:
        raise BadRow("missing_field", "no prompt")
    return number, texts


def _with_plain_responses(fields: Fields, layout: Layout) -> Fields:
    """The fields, with the prompt taken out of responses that are plain text."""
    if layout.response_is_chosen and "response" in fields:
        return fields | {"chosen": fields["response"]}
    if layout.response_is_chosen:
        return fields | {"chosen": _conversation(fields.get("messages"))[-1:]}
    chosen, rejected = fields.get("chosen"), fields.get("rejected")
    if not (isinstance(chosen, str) and isinstance(rejected, str)) or is_transcript(chosen):
        return fields
    if layout.hides_prompt and "prompt" not in fields:
        shared = chosen[: Prefix.similarity(chosen, rejected)]
        if not (cut := LAST_SENTENCE_END.match(shared) or LAST_SPACE.match(shared)):
            raise BadRow("empty_prompt", "the two texts begin differently, so they share no prompt")
        fields, start = fields | {"prompt": cut[0].rstrip()}, cut.end()
    elif layout.repeats_prompt and repeats_prompt(fields):
        start = len(fields["prompt"])
    else:
        return fields
    return fields | {"chosen": chosen[start:].lstrip(), "rejected": rejected[start:].lstrip()}


def _response(fields: Fields, side: str) -> list[Message]:
    """A response, after the turns before it if the row repeats those."""
    value, prompt = fields.get(side), fields.get("prompt")
    if is_transcript(value) and _is_whole_dialogue(value, fields):
        return transcript_messages(str(value))
    if isinstance(value, str) and _is_open_transcript(prompt):
        value = value.removeprefix(" ")  # the space after "Assistant:"
    messages = messages_of(value, "assistant", side)
    if not messages:
        raise BadRow("empty_response")
    if messages[-1]["role"] != "assistant":
        raise BadRow("malformed", f"the {side} ends on a {messages[-1]['role']} turn")
    return messages


def _is_whole_dialogue(transcript: Any, fields: Fields) -> bool:
    """A response may itself be a dialogue that the prompt asked for."""
    prompt = fields.get("prompt")
    return (
        prompt.strip() in transcript
        if isinstance(prompt, str)
        else not fields.keys() & {"prompt", "messages"}
    )


def _is_open_transcript(value: Any) -> bool:
    return is_transcript(value) and value.rstrip().endswith("\nAssistant:")


def _conversation(value: Any) -> list[Message]:
    if is_transcript(value):
        return transcript_messages(value)
    return messages_of(decoded(value, "conversation"), "user", "conversation")


def _prompt(fields: Fields, repeated: list[Message], responses: list[Message]) -> list[Message]:
    """The turns before the response. `repeated` are those that the response's own column holds."""
    if repeated and repeated[0]["role"] in ("system", "user") and not isinstance(fields.get("prompt"), list):
        has_user = any(message["role"] == "user" for message in repeated)
        if has_user:
            _check_same_prompt(fields.get("prompt"), repeated)
        return _with_system(fields, repeated if has_user else repeated + _written_prompt(fields))
    if "messages" in fields and not isinstance(fields.get("prompt"), list):
        turns = _conversation(fields["messages"])
        if turns and turns[-1] in responses:
            turns.pop()
        if "prompt" in fields and (not turns or turns[-1]["role"] in ("system", "assistant")):
            turns += _written_prompt(fields)
        elif responses and not repeated and turns and turns[-1]["role"] == "assistant":
            raise BadRow("malformed", "the conversation ends on a reply that is neither of the two responses")
    else:
        turns = _written_prompt(fields)
    spoken = [message for message in turns if message["role"] != "system"]
    if repeated[: len(turns)] == turns:
        turns = []
    elif repeated[: len(spoken)] == spoken:
        repeated = repeated[len(spoken) :]
    return _with_system(fields, turns + repeated)


def _check_same_prompt(written: Any, turns: list[Message]) -> None:
    """A prompt column beside whole conversations is not read, so it must be a copy."""
    if isinstance(written, str) and not any(
        written.strip() in turn["content"] or turn["content"].strip() in written for turn in turns
    ):
        raise BadRow("malformed", "the responses hold another prompt; --columns prompt= reads only theirs")


def _written_prompt(fields: Fields) -> list[Message]:
    prompt = fields.get("prompt")
    if _is_open_transcript(prompt):
        return transcript_messages(str(prompt))[:-1]
    turns = messages_of(prompt, "user", "prompt")
    if "input" in fields and not isinstance(prompt, list | dict):
        parts = fields["input"] if isinstance(fields["input"], list) else [fields["input"]]
        extra, text = "\n\n".join(text_of(part, "input") for part in parts), turns[0]["content"]
        if extra.strip():
            turns[0]["content"] = f"{text}\n\n{extra}" if text else extra
    return _history(fields.get("history") or []) + turns


def _history(value: Any) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's [question, answer] pairs."""
    value = decoded(value, "history")
    if isinstance(value, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in value):
        roles = ("user", "assistant")
        value = [
            {"role": role, "content": text} for turn in value for role, text in zip(roles, turn, strict=True)
        ]
    return messages_of(value, "user", "history")


def _with_system(fields: Fields, turns: list[Message]) -> list[Message]:
    system = text_of(fields.get("system", ""), "system prompt")
    if not system.strip() or (turns and turns[0]["role"] == "system"):
        return turns
    return [{"role": "system", "content": system}, *turns]


def _tools(fields: Fields) -> Any:
    prompt = fields.get("prompt")
    return tools_of(fields.get("tools", prompt.get("tools") if isinstance(prompt, dict) else None))


def _check_prompt(prompt: list[Message]) -> None:
    if all(is_blank(message) for message in prompt if message["role"] == "user"):
        raise BadRow("empty_prompt")


def _check_responses(chosen: Message, rejected: Message) -> None:
    if is_blank(chosen) or is_blank(rejected):
        raise BadRow("empty_response")
    if chosen == rejected:
        raise BadRow("identical")


def _stored_fields(row: dict[str, Any]) -> dict[str, Any]:
    """What `bmc bridge`, `bmc pairs` and `bmc weigh` add. Other programs use these names differently."""
    if FORMAT_KEY not in row:
        return {}
    stored: dict[str, Any] = {"status": row.get("status"), "continued": bool(row.get("continued"))}
    if row.get("original_chosen") is not None:
        chosen, rejected = (_response(row, f"original_{side}")[-1:] for side in ("chosen", "rejected"))
        _check_responses(chosen[0], rejected[0])
        stored |= {"original_chosen": chosen, "original_rejected": rejected}
    if row.get("chosen_spans") is not None:
        stored |= {name: _spans(row.get(name)) for name in ("chosen_spans", "rejected_spans")}
    return stored


def _spans(spans: Any) -> list[Span]:
    try:
        if all(0 <= span["start"] <= span["end"] and 0 <= span["weight"] <= 1 for span in spans):
            return list(spans)
    except (TypeError, KeyError):
        pass
    raise BadRow("malformed", "a weighted span needs a start, an end and a weight from 0 to 1")
