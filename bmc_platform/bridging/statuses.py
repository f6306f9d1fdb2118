"""What can become of a row."""

ACCEPTED = "accepted"
NOT_SELECTED = "not_selected"
NOT_TEXT = "not_text"
NO_CHANGE = "no_change"
ALREADY_RIGHT = "already_right"
FAILED = "failed"

# These say nothing of how well the model does its task.
NOT_JUDGED = (NO_CHANGE, ALREADY_RIGHT, FAILED)

MEANINGS = {
    ACCEPTED: "passed every gate",
    NO_CHANGE: "the editor says that the loser needs no change",
    ALREADY_RIGHT: "the model's own answer is right",
    NOT_SELECTED: "outside the proportion",
    NOT_TEXT: "a response is more than text, such as a tool call",
    "cut_off": "ended at the token limit, or within a sentence",
    "empty": "no text",
    "unchanged": "the same words as before",
    "refusal": "the editor declined",
    "comment": "talks about the task, or repeats the request",
    "copied": "a plain copy of the other response",
    "no_closer": "no closer to the edited response than the other one was",
    "unrelated": "shares hardly a word with the prompt or the responses",
    "wrong_answer": "does not reach the gold answer",
    "still_right": "meant to be wrong, but reaches the gold answer",
    "no_spans": "quotes nothing that is in the responses",
    "too_long": "does not fit the model's context",
    "unfit": "the model's chat template cannot hold it",
    FAILED: "no answer after every attempt",
}

CURES = {
    "cut_off": "Raise --max-tokens, or try a model that does not ramble.",
    "too_long": "Use a model with a longer context, or a lower --max-tokens.",
    "unchanged": "This editor copies where it should edit. Try a stronger one.",
    "unfit": "Try another model or --template.",
    "wrong_answer": "Check that the gold answers are right, or try a stronger editor.",
}
