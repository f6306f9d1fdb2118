"""The ways people write a conversation, brought to one: role/content messages with OpenAI tool calls."""

import ast
import json
import math
import re
from typing import Any

from bmc_platform.data.limits import MAX_MESSAGES, MAX_NESTING, check_size
from bmc_platform.data.records import BadRow, Message, Tools
from bmc_platform.errors import UserError

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
NAMES_A_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|tool)["']""")
TRANSCRIPT = re.compile(r"\s*Human:.*?\nAssistant:", re.DOTALL)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_of(value: Any, name: str) -> str:
    if is_missing(value):
        raise BadRow("missing_field", f"no {name}")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow("malformed", f"the {name} is a {type(value).__name__}")
    text = str(value)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow("not_text", f"the {name} holds half of a Unicode surrogate pair") from None
    return text


def decoded(value: Any, name: str) -> Any:
    """A structure, which may have been stored as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except ValueError:
            raise BadRow("malformed", f"the {name} is text that is not JSON") from None
        except RecursionError:
            raise BadRow("malformed", f"the {name} has more than {MAX_NESTING} levels") from None
        check_size(value, f"The {name}")
    return value


def are_written_messages(value: Any) -> bool:
    """Messages stored as text, which is all that a table's cell can hold."""
    return isinstance(value, str) and bool(WRITTEN_MESSAGES.match(value) and NAMES_A_SPEAKER.search(value))


def written_messages(text: str, name: str) -> Any:
    """The text is JSON, or Python's own spelling from pandas."""
    try:
        return decoded(text, name)
    except BadRow as not_json:
        try:
            # NumPy prints an array's items with a line break, and no comma, between them.
            return ast.literal_eval(text.strip().replace("}\n {", "}, {"))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise not_json from None


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(TRANSCRIPT.match(value))


def transcript_messages(transcript: str) -> list[Message]:
    gap = r"\r?\n" * (2 if re.search(r"\n\r?\nAssistant:", transcript) else 1)
    _, *parts = re.split(rf"(?:^|{gap})(Human|Assistant): ?", text_of(transcript, "transcript").lstrip())
    speakers, texts = parts[::2], parts[1::2]
    return messages_of(
        [{"role": who, "content": text} for who, text in zip(speakers, texts, strict=True)], "", ""
    )


def messages_of(value: Any, role: str, name: str) -> list[Message]:
    """A text (spoken by `role`), one message, or a list of messages."""
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        return [{"role": role, "content": text_of(value, name)}]
    if len(value) > MAX_MESSAGES:
        raise UserError(f"A conversation passes the limit of {MAX_MESSAGES:,} messages. Split or remove it.")
    return [_message(decoded(item, name) if are_written_messages(item) else item, name) for item in value]


def _message(given: Any, name: str) -> Message:
    if not isinstance(given, dict):
        raise BadRow("malformed", f"the {name} holds a {type(given).__name__} where a message should be")
    given = {str(key).lower(): value for key, value in given.items() if value is not None}
    speaker = str(given.get("role", given.get("from", ""))).strip().lower()
    if speaker not in ROLES:
        found = (
            f"the unknown role {speaker[:40]!r}"
            if speaker
            else f"no role, only {str(list(given))[1:-1][:200]}"
        )
        raise BadRow("malformed", f"the {name} has {found}")
    content = next((given[key] for key in ("content", "value", "text") if key in given), None)
    reasoning = next(
        (given[key] for key in ("reasoning_content", "thinking", "reasoning") if key in given), ""
    )
    calls = _as_list(decoded(given.get("tool_calls") or given.get("function_call") or [], "tool call"))
    if speaker in ("function_call", "tool_call"):
        content, calls = "", _as_list(decoded(content, "tool call"))
    elif ROLES[speaker] == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content, more_reasoning, more_calls = _parts(content, name)
        reasoning, calls = reasoning or more_reasoning, calls + more_calls
    message: Message = {
        "role": ROLES[speaker],
        "content": text_of("" if calls and content is None else content, f"content in the {name}"),
    }
    if reasoning:
        message["reasoning_content"] = text_of(reasoning, "reasoning")
    if calls:
        message["tool_calls"] = [_tool_call(decoded(call, "tool call")) for call in calls]
    if given.get("weight") == 0 or given.get("train") is False:
        message["weight"] = 0  # a turn that is context only
    return message | {key: text_of(given[key], key) for key in ("name", "tool_call_id") if key in given}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in content
    )


def _parts(parts: list[Any], name: str) -> tuple[str, str, list[Any]]:
    """Typed content parts as text, reasoning and tool calls."""
    text, reasoning, calls = "", "", []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        value = next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text"):
            text += text_of(value, f"text in the {name}")
        elif kind in ("reasoning", "thinking"):
            reasoning += text_of(value, f"reasoning in the {name}")
        elif kind in ("tool_call", "tool_use"):
            calls.append(part if value is None else value)
        else:
            raise BadRow("not_text", f"the {name} has a part of type {kind[:40]!r}")
    return text, reasoning, calls


def _tool_call(given: Any) -> dict[str, Any]:
    function = given.get("function") or given if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("malformed", "a tool call has no name")
    arguments: Any = next(
        (function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {}
    )
    # Templates expect an object here, and would quote JSON text a second time.
    body = {"name": function["name"], "arguments": decoded(arguments, "tool call's arguments")}
    identity = {"id": given["id"]} if given.get("id") else {}
    return _plain({**identity, "type": "function", "function": body}, "tool call")


def tools_of(value: Any) -> Tools:
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return None
    tools = [decoded(tool, "tool") for tool in _as_list(decoded(value, "list of tools") or [])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("malformed", "a tool is not a JSON schema")
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return _plain(wrapped, "list of tools") or None


def _plain(value: Any, name: str) -> Any:
    """The value with nothing in it but what JSON has."""
    try:
        return json.loads(text_of(json.dumps(value, ensure_ascii=False), name))
    except TypeError as error:
        raise BadRow("malformed", f"the {name} is not plain JSON ({error})") from None


def is_blank(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message)
