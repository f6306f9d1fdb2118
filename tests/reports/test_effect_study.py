import random
import re

import pytest
from bmc_jobs.effect_study import editor, inputs, task
from hypothesis import given
from hypothesis import strategies as st
from openai import BadRequestError, OpenAI

from bmc_platform.errors import UserError

QUESTION = "Ada has 12 coins, finds 5, sells 3, wins 7. How many now?"
GUIDE = "Begin with 12. Now 12 + 5 = 17. So 17 - 3 = 14. Now 14 + 7 = 21. The answer is 21."


@pytest.fixture(scope="module")
def splits():
    return inputs.splits(1)


def test_every_gold_answer_follows_from_its_question(splits):
    for row in splits["test"]:
        signed = re.sub(r"(loses|sells|drops) ", "-", row["question"])
        assert sum(map(int, re.findall(r"-?\d+", signed))) == int(row["answer"])
        assert row["solution"].endswith(f"The answer is {row['answer']}.")


def test_only_demonstrations_slip_and_only_by_a_carry(splits):
    def errors(name):
        return [int(row["solution"].split()[-1][:-1]) - int(row["answer"]) for row in splits[name]]

    assert not any(errors("questions") + errors("validation"))
    assert all(error % 10 == 0 for error in errors("demonstrations"))
    assert 0.3 < sum(map(bool, errors("demonstrations"))) / len(splits["demonstrations"]) < 0.7


def test_no_problem_is_in_two_splits(splits):
    problems = [task.read_question(row["question"]) for rows in splits.values() for row in rows]
    assert len(set(problems)) == len(problems) == sum(inputs.ROWS.values())


def test_the_editor_changes_only_the_wrong_numbers():
    attempt = "We start from 12. Add 5 to 12 to get {0}. Next {0} minus 3 is {1}. "
    attempt += "Then {1} plus 7 is {2}. The answer is {2}."
    assert editor.correct(QUESTION, GUIDE, attempt.format(18, 15, 22)) == attempt.format(17, 14, 21)


@given(st.integers(), st.text(st.sampled_from("Add to get 0123456789.+-= \n"), max_size=200))
def test_any_attempt_becomes_a_right_solution_and_a_right_one_stays(seed, attempt):
    generator = random.Random(seed)
    (problem,) = task.distinct_problems(1, generator)
    question, guide = task.question(problem, generator), task.solution(problem, generator)
    corrected = editor.correct(question, guide, attempt)
    assert corrected.count(".") == 5 and corrected.endswith(f"The answer is {problem.answer}.")
    assert editor.correct(question, guide, corrected) == corrected


def test_the_editor_answers_a_standard_client():
    with editor.serving(0) as url, OpenAI(base_url=url, api_key="none") as client:

        def ask(question):
            request = editor.INSTRUCTION.format(prompt=question, chosen=GUIDE, rejected="We start from 2.")
            reply = client.chat.completions.create(
                model="rules", messages=[{"role": "user", "content": request}]
            )
            return reply.choices[0].message.content

        assert ask(QUESTION) == GUIDE.replace("Begin with", "We start from")
        with pytest.raises(BadRequestError):
            ask("Why?")
        with pytest.raises(UserError, match="another --port"), editor.serving(client.base_url.port):
            pass
