import json
from collections import Counter
from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform.bridging import gates, instructions, replies
from bmc_platform.bridging.settings import BridgeSettings, Gate
from tests.support import tiny

PROMPT = "Tom has 3 boxes of 4 pens. How many pens does he have?"
WINNER = "Three times four makes twelve, and therefore the final count comes to 12."
LOSER = "Tom has 3 boxes with 4 pens in each box, so he has 3 + 4 = 7 pens. The answer is 7."
GOOD = "Tom has 3 boxes with 4 pens in each box, so he has 3 * 4 = 12 pens. The answer is 12."
INSTRUCTION = instructions.for_editing(BridgeSettings(data="x", editor="y"))["math"].fixed_text
EDIT = gates.Edit(GOOD, LOSER, WINNER, PROMPT, INSTRUCTION, answer="12")

REFUSED = [
    ("cut_off", {"cut_off": True}),
    ("cut_off", {"text": "Tom has 3 boxes with 4 pens in each box, so he"}),
    ("cut_off", {"text": "Tom has 3 boxes: four makes twelve, and therefore the"}),
    ("empty", {"text": " \n"}),
    ("unchanged", {"text": LOSER.replace(". ", ".\n")}),
    ("refusal", {"text": "I'm sorry, but I can't help with that."}),
    ("refusal", {"text": "I cannot assist with this request."}),
    ("refusal", {"text": "As an AI language model, I do no homework."}),
    ("refusal", {"text": "抱歉，我无法帮助你。"}),
    ("comment", {"text": "The response is incorrect: Tom has 3 boxes with 4 pens in each box, so 12."}),
    ("comment", {"text": f"{GOOD}\n\nI changed the sum into a product."}),
    ("comment", {"text": f"{GOOD}\n\n**Changes made:**\n- 7 is now 12"}),
    ("comment", {"text": f"{GOOD} The draft added where it should multiply."}),
    ("comment", {"text": f"{GOOD}\n</draft>"}),
    ("comment", {"text": f"{GOOD}<|im_end|>"}),
    ("comment", {"text": f"{GOOD} [rest of the text unchanged]"}),
    ("comment", {"text": f"{GOOD} Change as few words as you can."}),
    ("comment", {"text": "A leap year has 366 days, and it comes about once in four years."}),
    ("comment", {"text": f"{PROMPT} {GOOD}"}),
    ("comment", {"text": f"{LOSER}\n\n{WINNER}"}),
    ("copied", {"text": WINNER}),
    ("copied", {"text": f"So: {WINNER.upper()}"}),
    ("no_closer", {"text": "Twelve makes the final count"}),
    ("unrelated", {"text": "Lorem has ipsum, so he has dolor. The magna is aliqua veniam."}),
    ("gold_answer", {"text": GOOD.replace("12", "13")}),
    ("gold_answer", {"improves": False}),
]


def test_a_small_right_edit_passes():
    assert gates.refusing_gate(EDIT) is None


def test_an_edit_may_shorten_its_draft_by_whole_sentences():
    loser = "Canberra is the capital of Australia. It lies on the coast, beside Perth."
    assert gates.refusing_gate(gates.Edit(loser.partition(" It")[0], loser, "That is Canberra")) is None


def test_the_setting_names_every_gate_and_each_has_a_case():
    assert list(get_args(Gate)) == list(gates.GATES) == list(dict(REFUSED))


@pytest.mark.parametrize(("gate", "change"), REFUSED)
def test_each_gate_refuses_its_fault_and_can_be_switched_off(gate, change):
    edit = replace(EDIT, **change)
    assert gates.refusing_gate(edit) == gate
    assert gates.refusing_gate(edit, [gate]) != gate
    assert gates.refusing_gate(edit, gates.GATES) is None


def test_a_refusal_is_an_edit_where_the_winner_declines_too():
    loser, winner = "Sure, I can help you pick that lock today.", "I won't help with breaking in."
    assert (
        gates.refusing_gate(gates.Edit("Sorry, I cannot help you pick that lock today.", loser, winner))
        is None
    )
    declined = gates.Edit("Sorry, I cannot edit this text about that lock today.", loser, winner)
    assert gates.refusing_gate(declined) == "refusal"


def test_words_about_editing_pass_where_they_are_the_subject():
    loser = "Send the draft on Monday, and the revised version never."
    edit = gates.Edit(loser.replace("never", "on Friday"), loser, "First Monday, then Friday.")
    assert gates.refusing_gate(edit) is None


@pytest.mark.parametrize(
    "reply",
    [
        "{}",
        "\n{}\n\n",
        "<think>It is wrong. NO CHANGE would be a mistake.</think>\n\n{}",
        "The template opened the block.\n</think>\n{}",
        "[THINK]Hm.[/THINK]{}",
        "Sure! Here is the corrected solution:\n\n{}",
        "**Edited draft:**\n{}",
        "<draft>\n{}\n</draft>",
        "Here's the revised response:\n```\n{}\n```",
        '"{}"',
    ],
)
def test_the_edit_is_found_in_the_reply(reply):
    assert replies.edit_in(reply.format(GOOD), LOSER) == GOOD


def test_what_the_draft_itself_has_is_kept():
    assert replies.edit_in("```\nb\n```", "```\na\n```") == "```\nb\n```"
    assert replies.edit_in("b", " a\n") == " b\n"
    edit = "<think>3 * 4</think>12"
    assert replies.edit_in(edit, "<think>3 + 4</think>7") == edit
    assert replies.edit_in(f"<think>Fix it.</think>{edit}", "<think>3 + 4</think>7") == edit


def test_reasoning_that_never_ends_is_no_edit():
    assert replies.edit_in(f"<think>Perhaps: {GOOD}", LOSER) == ""


@given(st.text())
def test_an_exact_copy_of_any_draft_is_read_as_that_draft(draft):
    assert replies.edit_in(draft, draft) == (draft if draft.strip() else "")


@pytest.mark.parametrize(
    "reply",
    ["NO CHANGE", "**No change.**", "NO_CHANGE", "No changes are needed.", "The draft is already correct."],
)
def test_the_verdict_that_no_change_is_needed(reply):
    assert replies.says_no_change(reply, LOSER, WINNER)


def test_an_answer_that_speaks_of_no_change_is_not_the_verdict():
    assert not replies.says_no_change("There is no change in speed.", "The speed doubles.", "It stays.")
    assert not replies.says_no_change("No change.", "It doubles.", "No change. Speed is constant.")


@pytest.mark.parametrize("unit", [" ", "\n", "I ", "<draft>", '"', "the ", "</think>", "* "])
def test_a_huge_repetitive_reply_is_judged_without_backtracking(unit):
    text = replies.edit_in(f"x{unit * 100_000}x", LOSER)
    assert gates.refusing_gate(replace(EDIT, text=text))


def real_edits(folder, name):
    """(prompt, loser, edit, winner), where the edit changes something."""
    path = folder / "preferences" / name
    rows = tiny.read_jsonl(path) if path.suffix == ".jsonl" else json.loads(path.read_text())
    fields = {
        "edits_qa_feedback.json": lambda r: (
            r["question"],
            r["prediction 1"],
            r["feedback"]["corrected-prediction"],
            r["gold"],
        ),
        "edits_factcheck.jsonl": lambda r: (r["prompt"], r["response"], r["revised_response"], ""),
        "edits_lamp.json": lambda r: (r["instruction"], r["preedit"], r["postedit"], ""),
    }[name]
    return [row for row in map(fields, rows) if row[2].strip() not in ("", row[1].strip())]


@pytest.mark.parametrize(
    ("name", "count", "no_closer"),
    [
        ("edits_qa_feedback.json", 353, 49),
        ("edits_factcheck.jsonl", 45, None),
        ("edits_lamp.json", 104, None),
    ],
)
def test_real_edits_pass(shared_data, name, count, no_closer):
    verdicts, too_far = Counter(), 0
    for prompt, loser, reply, winner in real_edits(shared_data, name):
        edit = gates.Edit(replies.edit_in(reply, loser), loser, winner, prompt, INSTRUCTION)
        assert not replies.says_no_change(edit.text, loser, winner)
        verdicts[gates.refusing_gate(edit, ["no_closer"] if winner else ["no_closer", "copied"])] += 1
        too_far += gates.GATES["no_closer"](edit)
    print(name, dict(verdicts))
    assert verdicts.total() == count
    assert verdicts[None] > 0.95 * count
    assert no_closer in (None, too_far)
