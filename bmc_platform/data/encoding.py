"""The ids of a text that follows another, whose own ids must stay as the model is served them."""

from typing import Any

from bmc_platform.data.bulk import BulkEncoder
from bmc_platform.data.framing import Frame
from bmc_platform.data.records import Span
from bmc_platform.data.rendering import encode

# A text merges with at most one of these, so it can be encoded alone yet gets no leading-space marker.
NEUTRAL_CONTEXTS = ("0", "\n", "")

Piece = tuple[str, str]  # a context, and the text after it


def context_of(frame: Frame, before: str) -> str:
    """The end of `before` from its last added token. Nothing earlier affects how the next text is split."""
    return before[max([0, *(before.rfind(token) for token in frame.boundaries)]) :]


def encode_pieces(encoder: BulkEncoder, pieces: list[Piece]) -> list[list[int]]:
    """Each text's ids as they are in the whole, unless its first token would swallow the context's last."""
    contexts = list(dict.fromkeys(context for context, _ in pieces))
    encoded = encoder.encode([context + text for context, text in pieces] + contexts)
    context_ids = dict(zip(contexts, encoded[len(pieces) :], strict=True))
    results = []
    for (context, text), ids in zip(pieces, encoded, strict=False):
        before = context_ids[context]
        if ids[: len(before)] == before:
            results.append(ids[len(before) :])
        else:
            results.append(_separated(encoder.tokenizer, NEUTRAL_CONTEXTS, text)[1])
    return results


def _separated(tokenizer: Any, contexts: tuple[str, ...], text: str) -> tuple[str, list[int]]:
    """The first context that does not merge with the text, and the text's ids after it."""
    for context in contexts:
        before, ids = encode(tokenizer, [context, context + text])
        if ids[: len(before)] == before:
            break
    return context, ids[len(before) :]


def token_weights(tokenizer: Any, piece: Piece, content: str, spans: list[Span]) -> list[float]:
    """For each token of a reply, the greatest weight among the spans of `content` that it touches."""
    text = piece[1]
    context, ids = _separated(tokenizer, (piece[0], *NEUTRAL_CONTEXTS), text)
    offsets = tokenizer(context + text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    # A template may trim the content, and may open the reply with a reasoning block.
    trimmed = content.strip()
    found = text.rfind(trimmed, 0, offsets["offset_mapping"][-1][0] - len(context) + 1)
    start = len(context) + max(found, 0) - (len(content) - len(content.lstrip()))
    by_character = [0.0] * len(context + text)
    for span in sorted(spans, key=lambda span: span["weight"]):
        first = max(start + int(span["start"]), 0)
        last = start + min(int(span["end"]), len(content.rstrip()))
        by_character[first : max(last, first)] = [span["weight"]] * max(last - first, 0)
    return [
        max(by_character[first:last], default=0.0) for first, last in offsets["offset_mapping"][-len(ids) :]
    ]
