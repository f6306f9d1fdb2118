"""Writes out as plain text whatever a template would silently leave out: tools, reasoning, a system turn."""

import json
from itertools import count
from typing import Any

from bmc_platform.data.records import Message, Tools

TOOLS_PREAMBLE = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    "To call one, write a JSON object with its name and arguments between <tool_call> and </tool_call>."
)


def unrendered(messages: list[Message], tools: Tools, renders: frozenset[str]) -> set[str]:
    """What the conversation holds and the template does not show."""
    needs = {"tools"} if tools else set()
    for message in messages:
        if message["role"] == "system":
            needs.add("system")
        elif message["role"] == "tool":
            needs.add("tool_results")
        if message.get("tool_calls"):
            needs |= {"tool_calls", "any_call_id"}
            if message.get("content") or (message.get("reasoning_content") and "reasoning" not in renders):
                needs.add("text_beside_call")
        if message.get("reasoning_content"):
            needs.add("reasoning")
    return needs - renders


def spelt_out(messages: list[Message], tools: Tools, renders: frozenset[str]) -> tuple[list[Message], Tools]:
    if not unrendered(messages, tools, renders):
        return messages, tools
    if "any_call_id" not in renders:
        messages = _with_call_ids(messages)
    turns: list[Message] = []
    as_text = "tool_results" not in renders
    for index, message in enumerate(messages):
        if message["role"] == "tool" and as_text:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            # The results of parallel calls share one turn, since many templates want roles to alternate.
            if index and messages[index - 1]["role"] == "tool":
                result = f"{turns.pop()['content']}\n{result}"
            turns.append({"role": "user", "content": result})
        else:
            turns.append(_with_text_parts(message, renders))
            # A template with calls of its own takes a result only after one of those.
            if message.get("tool_calls") and {"tool_calls", "tool_results"} <= renders:
                as_text = "tool_calls" not in turns[-1]
    if tools and "tools" not in renders:
        listing = TOOLS_PREAMBLE.format("\n".join(map(_json, tools)))
        if turns[0]["role"] == "system":
            listing = f"{turns.pop(0)['content']}\n\n{listing}"
        turns, tools = [{"role": "system", "content": listing}, *turns], None
    return turns if "system" in renders else _without_system(turns), tools


def _with_text_parts(message: Message, renders: frozenset[str]) -> Message:
    message = message | {"content": message.get("content") or ""}
    if message.get("tool_calls") and unrendered([message], None, renders) & {
        "tool_calls",
        "text_beside_call",
    }:
        calls = [
            f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")
        ]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
    if message.get("reasoning_content") and "reasoning" not in renders:
        message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
    return message


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates insist on ids of nine letters or digits, which few data sets have."""
    turns: list[Message] = []
    waiting: list[tuple[str | None, dict[str, Any]]] = []  # each unanswered call, after its own id
    numbers = count(1)
    for message in messages:
        if given := message.get("tool_calls"):
            waiting = [(call.get("id"), call | {"id": f"call{next(numbers):05}"}) for call in given]
            message = message | {"tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            answered = next((item for item in waiting if item[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(answered)
            message = message | {"tool_call_id": answered[1]["id"], "name": answered[1]["function"]["name"]}
        turns.append(message)
    return turns


def _without_system(messages: list[Message]) -> list[Message]:
    """Each system turn opens the user turn after it."""
    turns: list[Message] = []
    for index, message in enumerate(messages):
        if index and messages[index - 1]["role"] == "system" and message["role"] in ("system", "user"):
            message = message | {"content": f"{turns.pop()['content']}\n\n{message['content']}"}
        turns.append(message | {"role": "user"} if message["role"] == "system" else message)
    return turns


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
