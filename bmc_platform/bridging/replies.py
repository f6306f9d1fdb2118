"""Find the edit in an editor's reply, without its reasoning, its lead-in or its wrapping."""

import re

from bmc_platform.bridging.instructions import NO_CHANGE_REPLY
from bmc_platform.generation.requests import REASONING_END, without_reasoning

LONGEST_VERDICT = 200
# Each pattern is bounded or anchored, so that no reply takes longer than its length to read.
LEAD_IN = re.compile(
    r"(?:(?:sure|certainly|of course|okay|ok)[,.!]?\s{1,4})?[#* ]{0,8}(?:(?:here(?: is|['’]s)|below is) )?"
    r"(?:(?:the|an?|my|your|whole|full|minimally) ){0,3}"
    r"(?:edited|revised|rewritten|corrected|improved|updated|modified|degraded|worse) "
    r"(?:draft|response|answer|solution|version|text)[^\n:]{0,80}:\**\s*",
    re.IGNORECASE,
)
TAGGED = re.compile(r"<((?:edited|revised|draft|response|answer)[\w-]{0,20})>(.*)</\1>", re.DOTALL)
FENCED = re.compile(r"(```)(?:text|markdown|plaintext)?\n(.*)\n```", re.DOTALL)
QUOTED = re.compile(r'("""|")(.*)\1', re.DOTALL)
NO_CHANGE = re.compile(
    r"\bno[ _-](?:changes?|edits?|corrections?|modifications?)"
    r"(?:[ _](?:is |are )?(?:needed|necessary|required))"
    r"|(?:needs|requires) no (?:changes?|edits?|corrections?|modifications?)"
    r"|\b(?:draft|response|answer|solution) is already correct"
    r"|(?:^|\n|\. )[^\w\n]{0,4}no[ _-]changes?\W{0,4}(?:$|\n)",
    re.IGNORECASE,
)


def edit_in(reply: str, draft: str) -> str:
    """The edit, with the white space that the draft has around it so that none shows up in the diff."""
    own = draft.strip()
    text = without_reasoning(reply, keep=len(REASONING_END.findall(draft))).strip()
    if (lead_in := LEAD_IN.match(text)) and not LEAD_IN.match(own):
        text = text[lead_in.end() :]
    for wrapping in (TAGGED, FENCED, QUOTED):
        wrapped = wrapping.fullmatch(text)
        if wrapped and wrapped[1] not in wrapped[2] and not _opens_like(own, wrapped[1]):
            text = wrapped[2].strip()
    before = draft[: len(draft) - len(draft.lstrip())]
    return before + text + draft[len(draft.rstrip()) :] if text else ""


def says_no_change(edit: str, *responses: str) -> bool:
    """Whether this is the verdict, and not the edit of a response that itself speaks of no change."""
    text = edit.strip()
    if len(text) > LONGEST_VERDICT or not NO_CHANGE.search(text):
        return False
    theirs = any(NO_CHANGE.search(own) or "no change" in own.casefold() for own in responses)
    return text == NO_CHANGE_REPLY or not theirs


def _opens_like(draft: str, mark: str) -> bool:
    return draft.startswith((mark, f"<{mark}>"))
