from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals.answers import check, check_stated_option, is_correct
from tests.evaluation import phrasings

RIGHT = [
    ("9 * 2 = 18\n#### 18", "18"),
    ("#### 1. Add them\nThat makes $1,200.50 in all.", "1200.5"),
    ("The answer is 3. Wait, the answer is: 4 apples, not 3.", "4"),
    ("She has **12** left after 3 days.", "12"),
    ("It takes 48 hours to fit the remaining 6 windows.", "48.0"),
    ("After spending 12, she has 30.", "30"),
    ("x = 5, so he has 10.", "10"),
    ("The change was -7 degrees.", "-7"),
    ("He is left with -$5.", "-5"),
    ("Therefore, he makes two trips.", "2"),
    ("The answer is 1 1/2", "1.5"),
    ("The answer is 0.3333.", "1/3"),
    ("The answer is 25%.", "0.25"),
    ("The answer is 25%.", "25"),
    ("The answer is 0.25.", r"25\%"),
    ("The answer is 1.5 million.", "1,500,000"),
    ("<think>The answer is 7.</think>It is 8.", "8"),
    ("答案是42。", "42"),
    (r"So $\boxed{\$10,\!080}$.", "10080"),
    (r"\boxed{x = 5 \text{ cm}}", "5"),
    (r"\boxed{90}", r"90^\circ"),
    (r"\boxed{\sqrt{16}}", "4"),
    (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt2}"),
    (r"So we get $1 + 2x + x^2$.", "(x+1)^2"),
    ("The answer is\n$$\n2\\pi\n$$", r"2 \pi"),
    (r"The roots are $\boxed{2}$ and $\boxed{-1}$.", "-1, 2"),
    (r"\boxed{\text{East}}", r"\text{east}"),
    ("The capital of France is Paris.", "paris"),
    ("The answer is the Pacific Ocean, the largest.", "Pacific Ocean"),
    ("首都是北京。", "北京"),
    ("Yes, penguins have no teeth.", "yes"),
    ("The answer is (B) Mars.", "B"),
    ("It leaves at 3:15 pm.", "3:15 P.M."),
]
WRONG = [
    ("", "18"),
    ("The answer is 1800.", "18"),
    ("The answer is 0.18.", "18"),
    ("The answer is 70001.", "70000"),
    ("The answer is 0.33.", "1/3"),
    ("The answer is 0.00002.", "0.00001"),
    ("The answer is -18.", "18"),
    ("The answer is 18 or 19.", "18"),
    ("There are 18 at first.\nThe answer is 20.", "18"),
    ("The answer is 1/0.", "1"),
    (r"The answer is $2\sqrt{3}$.", "2"),
    (r"The answer is 2\sqrt{3}", "3"),
    ("The answer is 2^5", "2"),
    (r"\boxed{3} or \boxed{4}", "4"),
    (r"\boxed{(1, 2)}", "(2, 1)"),
    (r"\boxed{\text{west}}", r"\text{east}"),
    ("It is not Paris.", "Paris"),
    ("Paris or Rome.", "Paris"),
    ("A Parisian suburb.", "Paris"),
    ("The answer is Paris Hilton.", "Paris"),
    ("There is no doubt.", "no"),
    ("A planet is round.", "A"),
    ("2024-05-01", "2024-01-05"),
]
QUESTION = "Where?\nOptions:\nroom\nbed room\nNew York, NY\nkitchen"


def test_right_answers_are_accepted():
    assert [case for case in RIGHT + phrasings.RIGHT if not is_correct(*case)] == []


def test_wrong_answers_are_refused():
    assert [case for case in WRONG + phrasings.WRONG if is_correct(*case)] == []


def test_the_result_is_told_from_the_numbers_around_it():
    responses = phrasings.EIGHTEEN + phrasings.NOT_EIGHTEEN
    assert [text for text in responses if is_correct(text, "18", phrasings.EGGS)] == phrasings.EIGHTEEN
    for other in ("2", "7", "9", "16"):
        assert [text for text in phrasings.EIGHTEEN if is_correct(text, other, phrasings.EGGS)] == []


def test_a_restated_question_is_no_answer():
    assert check(phrasings.EGGS, "2", phrasings.EGGS).extracted is None
    assert is_correct(f"**Question:** {phrasings.EGGS}\n\nShe makes $18.", "18", phrasings.EGGS)
    assert not is_correct("Is it Paris, Lyon, Nice?\nLyon.", "Paris")


def test_a_stated_option_may_be_decorated_but_not_hedged():
    responses = phrasings.KITCHEN + phrasings.NOT_KITCHEN
    accepted = [text for text in responses if check_stated_option(text, "kitchen", QUESTION).correct]
    assert accepted == phrasings.KITCHEN


@pytest.mark.parametrize("gold", ["B", "b", "(B)", "Mars", "B. Mars"])
@pytest.mark.parametrize("options", ["\nA. Venus\nB. Mars\nC. Earth", " (a) Venus (b) Mars (c) Earth"])
def test_an_option_is_given_by_its_letter_or_its_text(gold, options):
    responses = phrasings.MARS + phrasings.NOT_MARS
    assert [text for text in responses if is_correct(text, gold, f"Which is red?{options}")] == phrasings.MARS


def test_options_with_no_letters_count_in_order_except_under_the_qa_protocol():
    assert is_correct("The answer is (B).", "bed room", QUESTION)
    assert not is_correct("The answer is (B).", "room", QUESTION)
    assert not check_stated_option("The answer is (B).", "bed room", QUESTION).correct


@pytest.mark.parametrize(
    ("question", "response", "given"),
    [
        ("Does she have enough money for it?", "So Ava doesn't have enough money.", "no"),
        ("Is Paris in France?", "Paris is in France.", "yes"),
        ("Is Paris in Spain?", "Madrid is in Spain.", None),
        ("Is 5 greater than 7?", "5 is greater than 3.", None),
    ],
)
def test_a_sentence_that_echoes_the_question_says_yes_or_no(question, response, given):
    assert check(response, "yes", question).extracted == given


@pytest.mark.parametrize("gold", ["B", "12"])
def test_a_numeric_option_may_be_worked_out(gold):
    responses = ["B) 12", "12", "The answer is B", "2 * 6 = 12, so there are 12.", "10", "A", "It is 13."]
    assert [is_correct(text, gold, "2 * 6?\nA) 10\nB) 12") for text in responses] == [True] * 4 + [False] * 3


@pytest.mark.parametrize(
    ("response", "gold", "correct"),
    [
        ("The answer is kitchen\nThe answer is Bed Room.", "bed room", True),
        ("The answer is bed room", "room", False),
        ("the answer is: **new york, ny**", "New York, NY", True),
        ("The answer is kitchen, because we cook there.", "kitchen", True),
        ("The answer is kitchen, room", "kitchen", False),
        ("The answer is kitchen or room", "kitchen", False),
    ],
)
def test_an_option_is_what_follows_the_last_marker(response, gold, correct):
    assert check_stated_option(response, gold, QUESTION).correct is correct
    assert is_correct(response, gold, QUESTION) is correct


def test_a_response_with_no_answer_is_unparsed_and_not_merely_wrong():
    assert check("I cannot tell.", "18").extracted is None
    assert check_stated_option("Surely the kitchen.", "kitchen", QUESTION).extracted is None
    assert check("It is 17.", "18").extracted == "17"


@given(
    st.integers(-(10**9), 10**9),
    st.sampled_from(["#### {}", "The answer is {:,}.", r"\boxed{{{}}}", "So {} remain."]),
)
def test_a_number_equals_itself_and_neither_its_neighbour_nor_its_hundredfold(number, form):
    assert is_correct(form.format(number), str(number))
    assert not is_correct(form.format(number + 1), str(number))
    assert not number or not is_correct(form.format(number * 100), str(number))


@given(
    st.lists(st.sampled_from([*"{}$.,/-=(*%\n 07", "The answer is ", "####", "or", "one", "é", "\\"])).map(
        "".join
    ),
    st.sampled_from(["7", "yes", "B", "New York"]),
)
def test_any_text_gets_a_verdict(response, gold):
    verdict = check(response, gold)
    assert verdict.extracted is not None or not verdict.correct


@pytest.mark.parametrize(
    "piece", ["9", "1,", r"\boxed{", "The answer is ", "(1 ", " ", "*", "= ", "\n\nNote"]
)
def test_a_degenerate_response_is_handled(piece):
    response = piece * (100_000 // len(piece))
    assert not any(is_correct(response, gold) for gold in ("123", "yes", "B", "Paris"))


def test_expressions_are_checked_from_many_threads():
    with ThreadPoolExecutor(8) as pool:
        verdicts = pool.map(
            lambda n: is_correct(rf"\boxed{{\sqrt{{{n * n}}}}}", str(n + n % 2)), range(2, 18)
        )
    assert list(verdicts) == [n % 2 == 0 for n in range(2, 18)]


@pytest.mark.slow
def test_an_endless_expression_is_wrong_and_the_next_is_still_checked():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_correct, r"\boxed{9^{9^{9^{9}}}!}", r"\sqrt{2}").result(timeout=120)
    assert is_correct(r"\boxed{\sqrt{8}}", r"2\sqrt{2}")
