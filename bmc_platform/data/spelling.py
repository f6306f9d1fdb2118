"""Writes out as plain text whatever a template would silently leave out: tools, reasoning, a system turn."""

import json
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
            needs.add("tool_calls")
        if message.get("reasoning_content"):
            needs.add("reasoning")
    return needs - renders


def spelt_out(messages: list[Message], tools: Tools, renders: frozenset[str]) -> tuple[list[Message], Tools]:
    if not unrendered(messages, tools, renders):
        return messages, tools
    turns: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool" and "tool_results" not in renders:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            # The results of parallel calls share one turn, since many templates want roles to alternate.
            if index and messages[index - 1]["role"] == "tool":
                result = f"{turns.pop()['content']}\n{result}"
            turns.append({"role": "user", "content": result})
        else:
            turns.append(_with_text_parts(message, renders))
    if tools and "tools" not in renders:
        listing = TOOLS_PREAMBLE.format("\n".join(map(_json, tools)))
        if turns[0]["role"] == "system":
            listing = f"{turns.pop(0)['content']}\n\n{listing}"
        turns, tools = [{"role": "system", "content": listing}, *turns], None
    return turns if "system" in renders else _without_system(turns), tools


def _with_text_parts(message: Message, renders: frozenset[str]) -> Message:
    message = dict(message)
    if message.get("tool_calls") and "tool_calls" not in renders:
        calls = [
            f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")
        ]
        message["content"] = "\n".join(filter(None, [message.get("content"), *calls]))
    if message.get("reasoning_content") and "reasoning" not in renders:
        message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
    return message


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
