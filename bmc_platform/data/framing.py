"""What a chat template puts around a turn, learnt by rendering a few marked conversations."""

import re
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from rapidfuzz.distance import Prefix

from bmc_platform.data.records import BadRow, Message, Tools
from bmc_platform.errors import UserError

# They mark a part of a turn, and data may hold them.
REASONING_TAGS = re.compile(r"</?think>")


@dataclass(frozen=True)
class Frame:
    name: str
    end_of_turn: str
    stops: tuple[str, ...]  # every token that ends a reply, the end of turn first
    boundaries: tuple[str, ...]  # the template's own added tokens, which nothing merges across
    delimiters: re.Pattern[str]
    renders: frozenset[str]  # which of the things in `_abilities` it shows


_frames: WeakKeyDictionary[Any, tuple[Any, Frame]] = WeakKeyDictionary()


def frame_of(tokenizer: Any) -> Frame:
    template, frame = _frames.get(tokenizer, (None, None))
    if frame is None or template is not tokenizer.chat_template:
        frame = _learn(tokenizer)
        _frames[tokenizer] = (tokenizer.chat_template, frame)
    return frame


def template_name(tokenizer: Any) -> str:
    return vars(tokenizer).get("template_name") or f"the template of {tokenizer.name_or_path or 'the model'}"


def render(tokenizer: Any, messages: list[Message], tools: Tools = None, *, cue: bool = False) -> str:
    """The template's text. `cue` adds the generation prompt."""
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=cue, tokenize=False
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise BadRow("template_mismatch", f"{template_name(tokenizer)} failed: {error}") from None


def _turn(role: str, mark: str, **more: Any) -> Message:
    return {"role": role, "content": mark, **more}


def _learn(tokenizer: Any) -> Frame:
    name = template_name(tokenizer)
    turns = [_turn("user", "QMARK1"), _turn("assistant", "AMARK1"), _turn("user", "QMARK2")]
    try:
        whole = render(tokenizer, [*turns, _turn("assistant", "AMARK2")])
        prompt = render(tokenizer, turns, cue=True)
    except BadRow as error:
        raise UserError(
            f"On a plain conversation, {error}. Correct it, or choose another --template."
        ) from None
    parts = re.split("[QA]MARK[12]", whole)
    if len(parts) != 5 or "QMARK2" not in prompt:
        raise UserError(f"Each message's content must be rendered once, and {name} does not do that.")
    _, opening, between, _, closing = parts
    added = list(tokenizer.added_tokens_decoder.values())
    boundaries = [
        token.content for token in added if token.content.strip() and token.content in whole + prompt
    ]
    end_of_turn = _end_of_turn(tokenizer.eos_token, closing, between, boundaries, name)
    renders, after_call = _abilities(tokenizer)
    special = [token.content for token in added if token.special]
    call_ends = [token for token in special if after_call.rstrip().endswith(token)]
    stops = [end_of_turn, tokenizer.eos_token, *([] if end_of_turn in after_call else call_ends)]
    delimiters = {*special, *boundaries, *_written_delimiters([opening, between], boundaries)}
    spelt = sorted(text for text in delimiters if text and not REASONING_TAGS.fullmatch(text))
    return Frame(
        name,
        end_of_turn,
        tuple(dict.fromkeys(filter(None, stops))),
        tuple(boundaries),
        re.compile("|".join(map(re.escape, spelt))),
        renders,
    )


def _end_of_turn(eos: str | None, closing: str, between: str, boundaries: list[str], name: str) -> str:
    # An EOS that follows only the last turn ends the document, and some other token ends the turn.
    if eos and eos in closing[: Prefix.similarity(closing, between)]:
        return eos
    if present := [token for token in boundaries if token in closing]:
        return min(present, key=lambda token: (closing.index(token), -len(token)))
    if eos and not closing.strip():
        return eos
    raise UserError(
        f"A reply must end with a token of the tokenizer, and {name} ends it with {closing[:40]!r}. "
        "End the assistant's turn with {{ eos_token }}, or choose another --template."
    )


def _written_delimiters(frames: list[str], boundaries: list[str]) -> list[str]:
    """Markup that is not a token, such as `[INST]` or `### Response:`. A bare role name is only a word."""
    separators = "|".join([*map(re.escape, boundaries), REASONING_TAGS.pattern, "\n"])
    pieces = [piece.strip() for frame in frames for piece in re.split(separators, frame)]
    return [piece for piece in pieces if re.search(r"\w", piece) and re.search(r"[^\w\s]", piece)]


def _abilities(tokenizer: Any) -> tuple[frozenset[str], str]:
    """What the template shows when it is given it, and what it writes after a tool call."""

    def text(messages: list[Message], tools: Tools = None, cue: bool = True) -> str:
        try:
            return render(tokenizer, messages, tools, cue=cue)
        except BadRow:
            return ""

    question = _turn("user", "question")
    schema = {
        "type": "object",
        "properties": {"x": {"type": "string", "description": "x"}},
        "required": ["x"],
    }
    tools = [{"type": "function", "function": {"name": "PROBE", "description": "d", "parameters": schema}}]
    call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"x": "CALLED"}}}
    calling = [question, _turn("assistant", "", tool_calls=[call])]
    result = _turn("tool", "RESULT", name="f", tool_call_id="call00000")
    unnumbered = _turn("assistant", "", tool_calls=[{"type": "function", "function": call["function"]}])
    with_call = text(calling, tools, cue=False)
    shown = {
        "system": "PROBE" in text([_turn("system", "PROBE"), question]),
        "reasoning": "PROBE"
        in text([question, _turn("assistant", "a", reasoning_content="PROBE")], cue=False),
        "tools": "PROBE" in text([question], tools),
        "tool_calls": "CALLED" in with_call,
        "text_beside_call": "SAID" in text([question, calling[1] | {"content": "SAID"}], tools, cue=False),
        "any_call_id": bool(text([question, unnumbered, _turn("tool", "RESULT")], tools)) or not with_call,
        "tool_results": "RESULT" in text([*calling, result], tools),
    }
    after_call = with_call.partition("CALLED")[2]
    return frozenset(ability for ability, present in shown.items() if present), after_call
