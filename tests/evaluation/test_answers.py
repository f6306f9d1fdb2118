from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals.answers import check, check_stated_option, is_correct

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


@pytest.mark.parametrize(("response", "gold"), RIGHT)
def test_right_answers_are_accepted(response, gold):
    assert is_correct(response, gold), check(response, gold)


@pytest.mark.parametrize(("response", "gold"), WRONG)
def test_wrong_answers_are_refused(response, gold):
    assert not is_correct(response, gold), check(response, gold)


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


@pytest.mark.parametrize("piece", ["9", "1,", r"\boxed{", "The answer is ", "(1 ", " ", "*", "= "])
def test_a_degenerate_response_is_handled(piece):
    assert not is_correct(piece * 50_000, "123")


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
