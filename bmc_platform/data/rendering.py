"""The one way from messages to text and ids, which training, generation and serving all use."""

import json
from typing import Any

from bmc_platform.data.framing import REASONING_TAGS, Frame, frame_of, render
from bmc_platform.data.records import BadRow, Message, Tools
from bmc_platform.data.spelling import spelt_out

MARK = "ENDOFPROMPTMARK"


def prompt_text(tokenizer: Any, messages: list[Message], tools: Tools = None) -> str:
    """The conversation and the template's cue to reply. Raises BadRow if the template refuses it."""
    return render(tokenizer, *spelt_out(messages, tools, frame_of(tokenizer).renders), cue=True)


def prompt_ids(tokenizer: Any, messages: list[Message], tools: Tools = None) -> list[int]:
    # The template has written every special token that belongs there.
    return encode(tokenizer, [prompt_text(tokenizer, messages, tools)])[0]


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """The ids of exactly these texts, with no token added. A batch uses every core."""
    if not tokenizer.is_fast:
        return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    backend = tokenizer.backend_tokenizer
    if backend.truncation or backend.padding:  # left on by the tokenizer's file, or by an earlier call
        backend.no_truncation()
        backend.no_padding()
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def end_of_turn_ids(tokenizer: Any) -> list[int]:
    """The tokens on which generation must stop. The first is the one that ends a trained reply."""
    return tokenizer.convert_tokens_to_ids(list(frame_of(tokenizer).stops))


def spells_delimiter(tokenizer: Any, text: str) -> bool:
    """Whether the text would be read as a special token, or as the template's own markup."""
    return bool(frame_of(tokenizer).delimiters.search(text))


def refuse_delimiters(frame: Frame, messages: list[Message], tools: Tools = None) -> None:
    values = [value for message in messages for key, value in message.items() if key != "role"]
    for value in [*values, *(tools or [])]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if found := frame.delimiters.search(text):
            raise BadRow("spells_delimiter", f"it holds {found[0]!r}")


def reply_text(tokenizer: Any, prompt: list[Message], shown: str, reply: Message, tools: Tools = None) -> str:
    """What the model must write after `shown`, the prompt's text, up to its end-of-turn token."""
    frame = frame_of(tokenizer)
    messages, tools = spelt_out([*prompt, reply], tools, frame.renders)
    whole = render(tokenizer, messages, tools)
    if whole.startswith(shown):
        text = whole[len(shown) :]
    else:
        text = _after_rewritten_prompt(tokenizer, messages, tools)
    for written in (reply["content"], reply.get("reasoning_content")):
        if (
            written
            and written not in text
            and any(part.strip() not in text for part in REASONING_TAGS.split(written))
        ):
            raise BadRow("template_mismatch", f"{frame.name} leaves out part of the response")
    for stop in frame.stops:
        if (position := text.rfind(stop)) >= 0:
            return text[: position + len(stop)]
    return text.rstrip() + frame.end_of_turn


def _after_rewritten_prompt(tokenizer: Any, messages: list[Message], tools: Tools) -> str:
    """The reply's text under a template that renders earlier turns differently once a reply follows."""
    *earlier, last, reply = messages
    marked = [*earlier, last | {"content": last["content"] + MARK}]
    _, found, cue = render(tokenizer, marked, tools, cue=True).partition(MARK)
    rest = render(tokenizer, [*marked, reply], tools).partition(MARK)[2]
    if found and rest.startswith(cue):
        return rest[len(cue) :]
    # Some cue an open reasoning block, and show a finished turn with that block empty or stripped.
    if found and cue.rstrip().endswith("<think>"):
        if "</think>" in reply["content"] and "tool_calls" not in reply:
            return reply["content"].lstrip().removeprefix("<think>").lstrip("\n")
        if "</think>" in rest:
            return rest[rest.index("</think>") :]
    raise BadRow(
        "template_mismatch",
        f"{frame_of(tokenizer).name} cues a reply with {cue[-40:]!r}, and renders a finished one without it",
    )
