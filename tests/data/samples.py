"""Short ways to write rows, and to read or tokenize them."""

from bmc_platform.data.examples import token_pairs, token_sequences
from bmc_platform.data.reading import read_pairs
from bmc_platform.data.records import Conversation, Pair, Tally
from bmc_platform.data.settings import SourceSettings, TokenSettings

CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
SCHEMA = {
    "name": "weather",
    "description": "Forecasts",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def read(path, reader=read_pairs, **settings):
    tally = Tally()
    return list(reader(SourceSettings(data=str(path), **settings), tally)), tally.summary()


def texts(pairs):
    return [tuple(part[-1]["content"] for part in (p.prompt, p.chosen, p.rejected)) for p in pairs]


def _tokenized(tokenize, records, options):
    # A large count of rows keeps one bad row from being most of them.
    tally = Tally(rows=1000)
    examples = list(tokenize(records, TokenSettings(data="rows", model="model", **options), tally))
    return examples, tally.summary()


def tokenize_pair(tokenizer, prompt, chosen, rejected, tools=None, **options):
    """The example or None, and the tally's summary."""
    replies = [[assistant(reply) if isinstance(reply, str) else reply] for reply in (chosen, rejected)]
    pair = Pair(1, [user(prompt)] if isinstance(prompt, str) else prompt, *replies, tools)
    examples, summary = _tokenized(
        lambda pairs, settings, tally: token_pairs(tokenizer, pairs, settings, "original", tally),
        [pair],
        options,
    )
    return (examples[0] if examples else None), summary


def tokenize_conversation(tokenizer, messages, tools=None, **options):
    return _tokenized(
        lambda rows, settings, tally: token_sequences(tokenizer, rows, settings, tally),
        [Conversation(1, messages, tools)],
        options,
    )


def trained_text(tokenizer, sequence):
    return tokenizer.decode(
        [token for token, on in zip(sequence.input_ids, sequence.trained, strict=True) if on]
    )
