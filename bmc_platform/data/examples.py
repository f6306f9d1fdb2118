"""Pairs and conversations as the token sequences that training sees."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from bmc_platform.data import diff
from bmc_platform.data.bulk import BulkEncoder
from bmc_platform.data.encoding import Piece, context_of, encode_pieces, token_weights
from bmc_platform.data.framing import frame_of
from bmc_platform.data.records import BadRow, Conversation, Message, Pair, Tally, Tools
from bmc_platform.data.rendering import end_of_turn_ids, prompt_text, refuse_delimiters, reply_text
from bmc_platform.data.settings import TokenSettings
from bmc_platform.data.spelling import unrendered

Source = Literal["original", "bridged", "continued", "weighted"]
Record = TypeVar("Record", Pair, Conversation)

BATCH_CHARACTERS = 500_000


@dataclass
class TokenPair:
    row: int
    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]
    chosen_diff: bytearray
    rejected_diff: bytearray
    edit_distance: float
    original_distance: float
    truncated: bool
    spelt_out: bool
    chosen_weights: list[float] | None = None
    rejected_weights: list[float] | None = None


@dataclass
class TokenSequence:
    """A conversation is one of these, or several if its template rewrites earlier turns."""

    row: int
    input_ids: list[int]
    trained: bytearray
    truncated: bool
    spelt_out: bool


def token_pairs(
    tokenizer: Any, pairs: Iterable[Pair], settings: TokenSettings, source: Source, tally: Tally
) -> Iterator[TokenPair]:
    frame, stops = frame_of(tokenizer), end_of_turn_ids(tokenizer)

    def replies(pair: Pair) -> list[Message]:
        return [*pair.chosen, *pair.rejected, *(pair.original_chosen or []), *(pair.original_rejected or [])]

    def pieces_of(pair: Pair) -> list[Piece]:
        refuse_delimiters(frame, pair.prompt + replies(pair), pair.tools)
        shown = prompt_text(tokenizer, pair.prompt, pair.tools)
        context = context_of(frame, shown)
        texts = [reply_text(tokenizer, pair.prompt, shown, reply, pair.tools) for reply in replies(pair)]
        return [("", shown), *((context, text) for text in texts)]

    for pair, pieces, (prompt, *whole) in _encoded(tokenizer, pairs, pieces_of, tally):
        try:
            # Every method trains on the same rows of a file, so both of a row's pairs must be usable.
            fitted = [_fit(ids, len(prompt), settings) for ids in whole]
            if fitted[0] == fitted[1] or fitted[-2] == fitted[-1]:
                raise BadRow(
                    "identical", "they have the same tokens" if fitted == whole else "after truncation"
                )
            _refuse_early_stop(whole, stops[0])
        except BadRow as bad:
            tally.set_aside(pair.row, bad.reason, bad.detail)
            continue
        chosen, rejected = fitted[-2:] if source == "original" else fitted[:2]
        chosen_diff, rejected_diff, distance = diff.align(chosen, rejected)
        is_original = chosen is fitted[-2]
        example = TokenPair(
            *(pair.row, prompt, chosen, rejected, chosen_diff, rejected_diff, distance),
            original_distance=distance if is_original else diff.edit_distance(*fitted[-2:]),
            truncated=fitted != whole,
            spelt_out=bool(unrendered(pair.prompt + replies(pair), pair.tools, frame.renders)),
        )
        if source == "weighted":
            sides = zip(pieces[1:], replies(pair), (pair.chosen_spans, pair.rejected_spans), strict=False)
            example.chosen_weights, example.rejected_weights = (
                _fit(token_weights(tokenizer, piece, reply["content"], spans or []), len(prompt), settings)
                for piece, reply, spans in sides
            )
        yield example
    tally.require_mostly_good(settings.data)


def token_sequences(
    tokenizer: Any, conversations: Iterable[Conversation], settings: TokenSettings, tally: Tally
) -> Iterator[TokenSequence]:
    frame, stops = frame_of(tokenizer), end_of_turn_ids(tokenizer)

    def pieces_of(conversation: Conversation) -> list[Piece]:
        refuse_delimiters(frame, conversation.messages, conversation.tools)
        return _turn_pieces(tokenizer, conversation.messages, conversation.tools)

    for conversation, pieces, ids in _encoded(tokenizer, conversations, pieces_of, tally):
        spelt_out = bool(unrendered(conversation.messages, conversation.tools, frame.renders))
        sequences: list[TokenSequence] = []
        try:
            _refuse_early_stop(ids[1::2], stops[0])
            for (context, _), lead, whole in zip(pieces[::2], ids[::2], ids[1::2], strict=True):
                before = len(lead) + (len(sequences[-1].input_ids) if context else 0)
                if settings.truncate and sequences and before + len(whole) > settings.max_length:
                    sequences[0].truncated = True  # whole turns are better than a cut one
                    break
                reply = _fit(whole, before, settings)
                if not context:
                    sequences.append(
                        TokenSequence(conversation.row, [], bytearray(), reply != whole, spelt_out)
                    )
                sequences[-1].input_ids += lead + reply
                sequences[-1].trained += b"\0" * len(lead) + b"\1" * len(reply)
        except BadRow as bad:
            tally.set_aside(conversation.row, bad.reason, bad.detail)
        else:
            yield from sequences
    tally.require_mostly_good(settings.data)


def _turn_pieces(tokenizer: Any, messages: list[Message], tools: Tools) -> list[Piece]:
    """For each reply, the text that leads to it and then its own. A lead with no context starts afresh."""
    frame = frame_of(tokenizer)
    pieces: list[Piece] = []
    so_far, asked = "", False
    for index, message in enumerate(messages):
        asked = asked or message["role"] == "user"
        # An opening greeting answers nothing.
        if message["role"] != "assistant" or not asked or message.get("weight") == 0:
            continue
        shown = prompt_text(tokenizer, messages[:index], tools)
        reply = reply_text(tokenizer, messages[:index], shown, message, tools)
        goes_on = bool(so_far) and shown.startswith(so_far)
        pieces.append((context_of(frame, so_far), shown[len(so_far) :]) if goes_on else ("", shown))
        pieces.append((context_of(frame, shown), reply))
        so_far = shown + reply
    if not pieces:
        raise BadRow("missing_field", "no reply to train on follows a user turn")
    return pieces


def _fit(reply: list[Any], prompt_length: int, settings: TokenSettings) -> list[Any]:
    """The reply within the length limit: at least one token of text, and always its end of turn."""
    room = settings.max_length - prompt_length
    if len(reply) <= room:
        return reply
    if settings.truncate and room >= 2:
        return [*reply[: room - 1], reply[-1]]
    raise BadRow(
        "too_long", f"{prompt_length + len(reply):,} tokens, and the limit is {settings.max_length:,}"
    )


def _refuse_early_stop(replies: list[list[int]], end_of_turn: int) -> None:
    """A tokenizer that normalises text can make a delimiter out of characters that only resemble it."""
    if any(reply.count(end_of_turn) > 1 for reply in replies):
        raise BadRow("spells_delimiter", "a response holds the end-of-turn token")


def _encoded(
    tokenizer: Any, records: Iterable[Record], pieces_of: Callable[[Record], list[Piece]], tally: Tally
) -> Iterator[tuple[Record, list[Piece], list[list[int]]]]:
    """Each record's pieces and their ids. The tokenizer works on one batch while Python renders the next."""
    encoder = BulkEncoder(tokenizer)

    def batches() -> Iterator[list[tuple[Record, list[Piece]]]]:
        batch, size = [], 0
        for record in records:
            try:
                batch.append((record, pieces := pieces_of(record)))
            except BadRow as bad:
                tally.set_aside(record.row, bad.reason, bad.detail)
                continue
            size += sum(len(text) for _, text in pieces)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def results(
        batch: list[tuple[Record, list[Piece]]], job: Future[dict[Piece, list[int]]]
    ) -> Iterator[Any]:
        ids = job.result()
        return ((record, pieces, [ids[piece] for piece in pieces]) for record, pieces in batch)

    def encode_batch(batch: list[tuple[Record, list[Piece]]]) -> dict[Piece, list[int]]:
        # A bridged row holds its unedited response twice.
        distinct = list(dict.fromkeys(piece for _, pieces in batch for piece in pieces))
        return dict(zip(distinct, encode_pieces(encoder, distinct), strict=True)) if distinct else {}

    with ThreadPoolExecutor(1) as pool:
        previous = None
        for batch in batches():
            current = batch, pool.submit(encode_batch, batch)
            if previous:
                yield from results(*previous)
            previous = current
        if previous:
            yield from results(*previous)
