import json

import pytest

from bmc_platform.data.reading import (
    read_conversations,
    read_pairs,
    read_prompts,
    read_questions,
    read_requests,
)
from bmc_platform.data.records import Pair
from bmc_platform.data.settings import SourceSettings
from bmc_platform.errors import UserError
from tests.data.samples import CALL, SCHEMA, TOOLS, assistant, read, system, texts, user
from tests.support.tiny import write_jsonl

ONE = [user("Sum?")]
MANY = [system("Be brief."), user("Hi"), assistant("Hello"), user("Sum?")]
SHAREGPT = [
    {"from": who, "value": turn["content"]}
    for who, turn in zip(("system", "human", "gpt", "human"), MANY, strict=True)
]
TALK = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sum?\n\nAssistant:"
PLAIN = {"chosen": "It is 7", "rejected": "It is 8"}
GOOD = {"prompt": "Sum?", **PLAIN}


def sides(make):
    return {side: make(text) for side, text in PLAIN.items()}


@pytest.fixture
def rows(tmp_path):
    return lambda given, reader=read_pairs, **settings: read(
        write_jsonl(tmp_path / "r.jsonl", given), reader, **settings
    )


PAIR_SHAPES = {
    "strings": (GOOD, ONE),
    "other names": ({"Question": "Sum?", "chosenResponse": "It is 7", "Rejected Response": "It is 8"}, ONE),
    "lists": ({"prompt": MANY, **sides(lambda text: [assistant(text)])}, MANY),
    "prompt only inside": (sides(lambda text: [*MANY, assistant(text)]), MANY),
    "text prompt also inside": ({"prompt": "Sum?", **sides(lambda text: [*MANY, assistant(text)])}, MANY),
    "list prompt also inside": ({"prompt": MANY, **sides(lambda text: [*MANY, assistant(text)])}, MANY),
    "system not inside": ({"prompt": MANY, **sides(lambda text: [*MANY[1:], assistant(text)])}, MANY),
    "shared turns after the prompt": (
        {"prompt": MANY[:2], **sides(lambda text: [*MANY[2:], assistant(text)])},
        MANY,
    ),
    "texts that repeat the prompt": ({"prompt": "Sum?", **sides(lambda text: f"Sum? {text}")}, ONE),
    "texts that hide the prompt": (sides(lambda text: f"Sum? {text}"), ONE),
    "sharegpt": ({"conversations": SHAREGPT, **sides(lambda text: {"from": "gpt", "value": text})}, MANY),
    "conversation as json text": ({"messages": json.dumps(MANY), **PLAIN}, MANY),
    "alpaca": ({"instruction": "Add.", "input": "3, 4", "output": "7", **PLAIN}, [user("Add.\n\n3, 4")]),
    "alpaca with history": (
        {"instruction": "Sum?", "input": "", "system": "Be brief.", "history": [["Hi", "Hello"]], **PLAIN},
        MANY,
    ),
    "input as the prompt": ({"system": "", "input": "Sum?", **PLAIN}, ONE),
    "prompt beside its parts": ({"prompt": "Sum?", "instruction": "Sum", "input": "?", **PLAIN}, ONE),
    "transcripts": (sides(lambda text: f"{TALK} {text}"), MANY[1:]),
    "windows transcripts": (sides(lambda text: f"{TALK} {text}".replace("\n", "\r\n")), MANY[1:]),
    "transcript as the prompt": ({"prompt": TALK, **sides(lambda text: f" {text}")}, MANY[1:]),
    "openai": (
        {
            "input": {"messages": MANY},
            "preferred_output": [assistant("It is 7")],
            "non_preferred_output": [assistant("It is 8")],
        },
        MANY,
    ),
    "beside a demonstration": (
        {"messages": [*MANY, assistant("It is 7")], "rejected_response": "It is 8"},
        MANY,
    ),
    "content parts": ({"prompt": [user([{"type": "text", "text": "Sum?"}])], **PLAIN}, ONE),
}


@pytest.mark.parametrize("shape", PAIR_SHAPES)
def test_pairs_are_recognised_with_no_mapping(rows, shape):
    row, prompt = PAIR_SHAPES[shape]
    assert rows([row])[0] == [Pair(1, prompt, [assistant("It is 7")], [assistant("It is 8")])]
    [(number, asked)] = rows([row], read_prompts)[0]
    assert number == 1 and prompt[-1]["content"] in asked
    if "output" not in row:
        assert rows([row], read_conversations)[0][0].messages == [*prompt, assistant("It is 7")]
    assert rows([row], read_requests)[0] == [(1, prompt)]


SFT_SHAPES = {
    "messages": {"messages": [*MANY, assistant("7")]},
    "unanswered last turn": {"messages": [*MANY, assistant("7"), user("Thanks")]},
    "sharegpt": {"system": "Be brief.", "conversations": [*SHAREGPT[1:], {"from": "gpt", "value": "7"}]},
    "completion": {"prompt": MANY, "completion": [assistant("7")]},
    "alpaca": {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Sum?", "output": 7},
    "transcript": {"system": "Be brief.", "text": f"{TALK} 7"},
    "winners of pairs": {"conversations": SHAREGPT, "chosen": "7", "rejected": "8"},
}


@pytest.mark.parametrize("shape", SFT_SHAPES)
def test_demonstrations_are_recognised_with_no_mapping(rows, shape):
    [conversation] = rows([SFT_SHAPES[shape]], read_conversations)[0]
    assert conversation.messages == [*MANY, assistant("7")]


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, tool_calls=[{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]),
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        assistant([{"type": "tool_call", "value": json.dumps(CALL["function"])}]),
    ],
)
def test_each_spelling_of_a_tool_call_gives_the_same_one(rows, turn):
    [pair] = rows([{"prompt": "Rain?", "chosen": turn, "rejected": "No", "tools": json.dumps([SCHEMA])}])[0]
    assert (pair.chosen, pair.tools) == ([assistant("", tool_calls=[CALL])], TOOLS)


def test_prompts_need_no_response(rows):
    given = [{"question": "Sum?"}, {"messages": MANY}, {"messages": [*MANY, assistant("7")]}]
    assert rows(given, read_requests)[0] == [(1, ONE), (2, MANY), (3, MANY)]


def test_responses_labelled_as_bad_are_not_taken_for_demonstrations(rows):
    given = [{"prompt": "Sum?", "completion": "8", "label": False}]
    with pytest.raises(UserError, match="undesirable"):
        rows(given, read_conversations)
    assert rows(given, read_conversations, columns={"response": "completion"})[0]


def test_text_that_only_resembles_a_structure_is_left_alone(rows):
    given = [
        ("Hello", "Hello! How can I help?", "Hello!"),
        ("Write a dialogue.", "Human: Hi\n\nAssistant: Hello", "Human: Yo\n\nAssistant: Hey"),
        ("Human: Hi\n\nAssistant: Hello\n\nRate that.", json.dumps([assistant("x")]), "1"),
    ]
    assert texts(rows([dict(zip(GOOD, row, strict=True)) for row in given])[0]) == given
    for row in given[:2]:
        assert texts(rows([dict(zip(GOOD, row, strict=True))])[0]) == [row]


def test_a_field_that_first_appears_late_in_the_file_is_read(rows):
    pairs, _ = rows([GOOD] * 300 + [GOOD | {"system": "Be brief."}])
    assert pairs[-1].prompt == [system("Be brief."), *ONE]


def test_a_mapping_reaches_nested_values_and_joins_columns(rows):
    row = {"Q": "Sum?", "notes": [["3"], "4"], "a.b": {"all tries": ["8", {"text": "7"}]}, "chosen": "unused"}
    columns = {"prompt": "q+notes", "chosen": "a.b.all tries.-1.text", "rejected": "a.b.all tries.0"}
    assert texts(rows([row], columns=columns)[0]) == [("Sum?\n\n3\n4", "7", "8")]


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        (
            {"question": "q", "good": {"text": "a"}, "bad": "b"},
            {},
            "found are: question, good.text, bad.*--columns prompt=question --columns chosen=COLUMN",
        ),
        ({"prompt": "q", "chosen": "a"}, {}, "no column for rejected"),
        ({"prompt": "q", "responses": ["x", "y"], "chosen": 1, "rejected": 0}, {}, "labels such as '1'"),
        ({"prompt": "q", "a": "x", "b": "y", "winner": "model_b", "loser": "model_a"}, {}, "holds labels"),
        ({"q": "Sum?", **PLAIN}, {}, "no column for the prompt"),
        ({"question": "Sum?", "query": "Other?", **PLAIN}, {}, "could be 'question' or 'query'"),
        (GOOD, {"chosen": "chosn"}, "no column 'chosn'. Did you mean 'chosen'"),
        (GOOD | {"chosen": {"solution": "a"}}, {}, "no role, only 'solution'.*--columns"),
    ],
)
def test_an_unknown_or_ambiguous_shape_lists_the_columns_and_the_mapping(rows, row, columns, message):
    with pytest.raises(UserError, match=message):
        rows([row], columns=columns)


def test_a_mapping_written_backwards_is_refused():
    with pytest.raises(UserError, match="'question' is not a field; write FIELD=YOUR_COLUMN"):
        SourceSettings.parse({"data": "x", "columns": {"question": "prompt"}})


def test_bad_rows_are_set_aside_by_reason_and_number(rows, tmp_path):
    bad = [
        ("missing_field", {"prompt": "q", "chosen": "a"}),
        ("missing_field", PLAIN),
        ("missing_field", GOOD | {"chosen": float("nan")}),
        ("identical", GOOD | {"rejected": "It is 7"}),
        ("empty_response", GOOD | {"chosen": " \n"}),
        ("empty_response", GOOD | {"chosen": []}),
        ("empty_prompt", GOOD | {"prompt": ""}),
        ("malformed", GOOD | {"chosen": True}),
        ("malformed", GOOD | {"prompt": [{"role": "narrator", "content": "q"}]}),
        ("malformed", "just a string"),
        ("not_text", GOOD | {"chosen": "\ud83d"}),
        ("not_text", GOOD | {"prompt": [user([{"type": "image_url", "image_url": "a.png"}])]}),
        ("not_text", GOOD | {"images": ["a.png"]}),
        ("malformed", {"messages": [*ONE, assistant("It is 9")], **PLAIN}),
        ("malformed", {"prompt": "Other?", **sides(lambda text: [*ONE, assistant(text)])}),
        ("differ_before_last_turn", {"chosen": f"{TALK} 7", "rejected": f"{TALK} 7\n\nAssistant: 8"}),
        ("in_benchmark", GOOD),
    ]
    (tmp_path / "exclude").write_text(f"{len(bad)}\n")
    pairs, summary = rows([row for _, row in bad] + [GOOD] * 20, exclude=str(tmp_path / "exclude"))
    found = {number: reason for reason, numbers in summary["dropped_rows"].items() for number in numbers}
    assert found == {number: reason for number, (reason, _) in enumerate(bad, 1)}
    assert summary["rows"] == len(pairs) + sum(summary["dropped"].values()) == 37


def test_mostly_bad_rows_stop_the_read(rows):
    twin = GOOD | {"rejected": "It is 7"}
    assert len(rows([GOOD, twin])[0]) == 1
    with pytest.raises(UserError, match=r"2 of 3: in 2, the two responses are the same \(row 2\)"):
        rows([GOOD, twin, twin])


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "Sum?", "answer": "3 + 4 = <<3+4=7>>7\n#### 1,007"}, "1,007"),
        ({"problem": "Sum?", "solution": "Because.\nThe answer is beads.", "answer": "Beads"}, "Beads"),
        (
            {"query": "Sum?", "response": "#### 7\nThe answer is: \\frac{1}{2}", "original_question": "?"},
            "\\frac{1}{2}",
        ),
        ({"problem": "Sum?", "solution": "So $\\boxed{\\frac{1}{2}}$."}, "\\frac{1}{2}"),
        ({"problem": "Sum?", "solution": "#### Step one\nAdd.\nSo $\\boxed{7}$."}, "7"),
        ({"messages": [*ONE, assistant("Let's see.\nThe answer is 7.")]}, "7"),
        ({"question": "Sum?", "answer": 0}, "0"),
        ({"question": "Sum?", "answer": False}, "False"),
        ({"instruction": "Sum?", "output": "No idea."}, None),
    ],
)
def test_questions_give_their_solution_and_final_answer(rows, row, answer):
    [question] = rows([row], read_questions)[0]
    solution = next((row[key] for key in ("solution", "response", "output", "answer") if key in row), None)
    assert (question.prompt, question.answer) == (ONE, answer)
    assert question.solution == (row["messages"][-1]["content"] if solution is None else str(solution))


def test_a_stored_pair_reads_back_and_a_newer_format_is_refused(rows):
    seven, eight, edited = ([assistant(text)] for text in ("7", "8", "It is 7"))
    pair = Pair(1, MANY, edited, eight, TOOLS, "7", seven, eight, "bridged")
    assert rows([pair.stored()])[0] == [pair]
    assert pair.original() == Pair(1, MANY, seven, eight, TOOLS, "7")
    with pytest.raises(UserError, match="has format 2"):
        rows([pair.stored() | {"bmc_format": 2}])
