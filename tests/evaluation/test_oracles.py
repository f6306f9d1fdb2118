"""Published outputs and judgments, replayed through the product, must give the published figures."""

import gzip
import itertools
import json
import math
import random
import re
import shutil
import subprocess
import sys

import pytest

from evals import alpacaeval, benchmarks, pairwise, statistics
from evals.answers import is_correct
from evals.choices import options_in
from evals.sources import Sources
from tests.evaluation.support import asked, chat, endpoint, evaluate, oracle
from tests.support.tiny import read_jsonl, write_jsonl


@pytest.fixture
def items_of(data_dir, tmp_path):
    return lambda name: benchmarks.load(name, Sources(tmp_path, str(data_dir))).items


@pytest.fixture
def replay(tmp_path, data_dir):
    """Score responses, given in the benchmark's order, from a file in which they are shuffled."""

    def run(name, responses, **settings):
        rows = [{"index": index, "response": response} for index, response in enumerate(responses)]
        random.Random(0).shuffle(rows)
        file = write_jsonl(tmp_path / "responses.jsonl", rows)
        result = evaluate(tmp_path / "out", name, responses=file, **{"data_dir": data_dir} | settings)
        return result, read_jsonl(tmp_path / "out" / name / "items.jsonl")

    return run


SIZES = {"ecqa": 2194, "qasc": 926, "openbookqa": 500, "strategyqa": 229}
SIZES |= {"gsm8k": 1319, "math": 500, "mawps": 2065, "tabmwp": 1000}


@pytest.mark.parametrize("name", SIZES)
def test_gold_solutions_score_100(name, items_of, replay):
    def solution(item):
        # StrategyQA and MAWPS have no solutions, and TabMWP's need not name the option that they argue for.
        is_open = not item.solution or (name == "tabmwp" and options_in(item.prompt))
        return f"{item.solution}\nThe answer is {item.gold}." if is_open else item.solution

    result, _ = replay(name, map(solution, items_of(name)))
    assert (result["score"], result["n"], result["limit"]) == (100, SIZES[name], None)
    assert result["protocol"]["official_data"]


def test_tabmwp_solutions_fail_as_they_stand_only_where_they_state_no_choice(items_of, replay):
    items = items_of("tabmwp")
    _, rows = replay("tabmwp", [item.solution for item in items])
    missed = [item for item, row in zip(items, rows, strict=True) if row["verdict"] != "correct"]
    assert {item.index for item in missed} == {246, 504, 627, 656, 786, 971}
    assert all(options_in(item.prompt) and rows[item.index]["verdict"] == "unparsed" for item in missed)


@pytest.mark.parametrize("name", ["ecqa", "qasc", "openbookqa", "strategyqa", "tabmwp"])
def test_no_other_option_is_accepted(name, items_of):
    check = benchmarks.CHECKERS["final_answer" if name == "tabmwp" else "stated_option"]
    for item in items_of(name):
        for option in options_in(item.prompt):
            verdict = check(f"The answer is {option}", item.gold, item.prompt)
            assert verdict.correct == (option.lower() == item.gold.lower()), (item, option)


def test_gsm8k(shared_data, replay):
    published = oracle(shared_data, "math/gsm8k.abel-7b-001.jsonl.gz")
    result, rows = replay("gsm8k", [row["response"] for row in published])
    assert result["score"] == pytest.approx(59.74, abs=0.005)
    assert [row["verdict"] == "correct" for row in rows] == [row["result"] for row in published]


def test_four_other_models_on_gsm8k_match_their_labels(shared_data):
    rows = read_jsonl(shared_data / "preferences/gsm8k_model_solutions.jsonl")
    attempts = [(row, attempt) for row in rows for attempt in row.values() if isinstance(attempt, dict)]
    assert len(attempts) == 3884
    for row, attempt in attempts:
        gold = row["ground_truth"].rpartition("A: ")[2]
        assert is_correct(attempt["solution"], gold, row["question"]) == attempt["is_correct"], attempt


def test_math_500(shared_data, replay):
    published = oracle(shared_data, "math/math500.llama-3.1-8b-instruct.jsonl.gz")
    result, rows = replay("math", [row["code"][0] for row in published])
    assert result["score"] == pytest.approx(50.6, abs=1.5)
    assert (rows[97]["extracted"], rows[97]["verdict"]) == (
        "west",
        "wrong",
    )  # labelled correct, against "east"


@pytest.mark.parametrize(
    ("part", "disagreements"),
    [
        # Read one by one: docs/evaluation.md says what each is.
        ("addsub", {343}),
        ("multiarith", {20, 194, 295, 496}),
        ("singleeq", {216, 306, 312, 327, 333, 403}),
    ],
)
def test_mawps_disagrees_with_its_labels_only_where_known(shared_data, part, disagreements):
    published = oracle(shared_data, f"math/mawps-{part}.text-davinci-003.json.gz")
    assert disagreements == {
        index
        for index, row in enumerate(published)
        if is_correct(row["chain-of-thought"], str(row["answer"]), row["question"]) != row["ans"]
    }


def test_tabmwp_free_text_disagrees_with_its_labels_only_where_known(shared_data, data_dir, replay):
    problems = json.loads(gzip.decompress((data_dir / "tabmwp/problems_test1k.json.gz").read_bytes()))
    published = oracle(shared_data, "math/tabmwp.text-davinci-002.json.gz")["results"]
    _, rows = replay("tabmwp", [(published[key]["output"] or "").replace("\\n", "\n") for key in problems])
    differing = {
        row["gold"]
        for key, row in zip(problems, rows, strict=True)
        if not problems[key]["choices"] and (row["verdict"] == "correct") != published[key]["true_false"]
    }
    assert differing == {"48/103", "4", "5/28", "65.63", "11/56"}


@pytest.fixture
def alpaca_dir(shared_data, data_dir, tmp_path):
    """The benchmark's files, and a stand-in for the length control's."""
    folder = shutil.copytree(data_dir / "alpacaeval2", tmp_path / "data" / "alpacaeval2")
    folder.chmod(0o700)
    shutil.copy(shared_data / "oracles/alpacaeval2/df_gamed_reconstructed.csv", folder / "df_gamed.csv")
    return folder.parent


def recorded_judge(annotations):
    """Answers as the published judge did, whichever response is shown first."""
    recorded = {}
    for row in annotations:
        ours = row["preference"] - 1
        for first, second, share in [("output_1", "output_2", ours), ("output_2", "output_1", 1 - ours)]:
            prompt = alpacaeval.judge_messages(row["instruction"], row[first], row[second])[-1]["content"]
            recorded[prompt] = share

    def script(body):
        second = recorded.get(asked(body), 0.5)
        shares = {"m": 1 - second, "M": second}
        return chat("M", logprobs={token: math.log(share) for token, share in shares.items() if share})

    return script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "raw", "controlled"),
    [("claude-2", 17.188240, 28.155196), ("FuseChat-Llama-3.2-3B-Instruct", 51.296677, 53.998837)],
)
def test_alpacaeval(shared_data, alpaca_dir, replay, model, raw, controlled):
    annotations = oracle(shared_data, f"alpacaeval2/{model}.annotations.json.gz")
    with endpoint(recorded_judge(annotations)) as judge:
        responses = [row["output_2"] for row in annotations]
        result, rows = replay(
            "alpacaeval2", responses, data_dir=alpaca_dir, judge="j", judge_endpoint=judge.url
        )
    assert result["score"] == pytest.approx(raw, abs=1e-6)
    assert result["length_controlled"] == pytest.approx(controlled, abs=0.1)
    assert 350 < sum(row.get("shown_as") == "m" for row in rows) < 455


@pytest.mark.slow
def test_a_failed_judgment_does_not_shift_the_rows_of_the_length_control(shared_data, alpaca_dir, replay):
    annotations = oracle(shared_data, "alpacaeval2/claude-2.annotations.json.gz")
    recorded = recorded_judge(annotations)
    with endpoint(
        lambda body: "?" if annotations[0]["instruction"] in asked(body) else recorded(body)
    ) as judge:
        responses = [row["output_2"] for row in annotations]
        result, _ = replay("alpacaeval2", responses, data_dir=alpaca_dir, judge="j", judge_endpoint=judge.url)
    assert (result["n"], result["failed_judgments"]) == (804, 1)
    assert result["length_controlled"] == pytest.approx(28.155196, abs=0.2)


@pytest.mark.slow
def test_alpacaeval_prompt_and_preference_are_the_librarys(shared_data):
    row = oracle(shared_data, "alpacaeval2/claude-2.annotations.json.gz")[0]
    program = f"""
import json, pathlib, sys, pandas
from alpaca_eval import completion_parsers, utils
row = json.load(sys.stdin)
template = (pathlib.Path(utils.__file__).parents[1] / "{alpacaeval.PROMPT_FILE}").read_text()
prompt = utils.make_prompts(pandas.DataFrame([row]), template)[0][0]
preference = completion_parsers.logprob_parser(row["raw_completion"], "m", ["m", "M"], is_binarize=False)[0]
print(json.dumps([utils.prompt_to_chatml(prompt), preference]))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], input=json.dumps(row), capture_output=True, text=True
    )
    messages, preference = json.loads(done.stdout)
    top = row["raw_completion"]["logprobs"]["content"][0]["top_logprobs"]
    assert alpacaeval.judge_messages(row["instruction"], row["output_1"], row["output_2"]) == messages
    ours = alpacaeval.preference_for_second({token["token"]: token["logprob"] for token in top})
    assert 1 + ours == pytest.approx(preference)


def games_of(winners):
    """The two verdicts that expand to these battles. A game that had failed left none."""
    battles = {"A>>B": ["A"] * 3, "A>B": ["A"], "A=B": ["tie"], "B>A": ["B"], "B>>A": ["B"] * 3, "failed": []}
    seats = [{"A": "model_a", "B": "model_b", "tie": "tie"}, {"A": "model_b", "B": "model_a", "tie": "tie"}]
    return next(
        games
        for games in itertools.product(battles, repeat=2)
        if winners == [seat[side] for seat, game in zip(seats, games, strict=True) for side in battles[game]]
    )


def test_arena_hard_from_the_battles(shared_data, data_dir, items_of, replay):
    questions = read_jsonl(data_dir / "arenahard/question.jsonl")
    battles = oracle(shared_data, "arenahard/gpt-3.5-turbo-0125.battles.jsonl")
    games = [
        games_of([battle["winner"] for battle in battles if battle["question_id"] == question["question_id"]])
        for question in questions
    ]

    def script(body):
        found = re.search(r"<answer_(.)>\nResponse (\d+)\n", asked(body))
        return f"[[{games[int(found[2])][found[1] == 'A']}]]" if found else "[[A>B]]"

    with endpoint(script) as judge:
        responses = [f"Response {index}" for index in range(500)]
        result, rows = replay("arenahard", responses, judge="j", judge_endpoint=judge.url, judge_prompt="own")
    assert result["score"] == pytest.approx(23.34, abs=0.005)
    assert sum(row["weight"] for row in rows) == 1414
    assert result["interval"] == pytest.approx([21.67, 25.27], abs=2)


def test_arena_hard_from_the_judges_text(shared_data):
    judgments = oracle(shared_data, "arenahard/llama-3-base-8b-tr-kto.judgments.jsonl.gz")
    verdicts = [[pairwise.parse_verdict(game["judgment"]) for game in row["games"]] for row in judgments]
    scores, weights = zip(*(pairwise.pool(games, strong=3) for games in verdicts if any(games)), strict=True)
    assert sum(games.count(None) for games in verdicts) == 19 and sum(weights) == 477
    assert statistics.mean(scores, weights) == pytest.approx(12.89, abs=0.005)
