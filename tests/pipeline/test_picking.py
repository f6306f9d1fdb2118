import pytest

from bmc_platform import StageError
from bmc_platform.pipeline import picking
from bmc_platform.pipeline.planning import make_plan


@pytest.fixture
def picks(pairs_file, answers):
    stages = {
        "tune": {
            "run": "train",
            "data": pairs_file,
            "model": "a/b",
            "sweep": {"method": ["dpo", "ipo"], "seed": [1, 2]},
        },
        "check": {"run": "eval", "model": "stage:tune", "benchmark": "./sums.jsonl"},
        "by-score": {"run": "pick", "from": "stage:check", "per": "method"},
        "by-accuracy": {"run": "pick", "from": "stage:tune"},
    }
    return {node.name: node for node in make_plan({"stages": stages}, (), None).nodes}


def test_the_best_validation_score_picks_the_run_that_was_scored(picks):
    pick = picks["by-score[method=ipo]"]
    scores = [{"results": {"sums": {"score": score}}} for score in (10, 30)]
    winner, _ = picking.choose(pick, dict(zip(pick.needs.values(), scores, strict=True)))
    assert winner is picks["tune[method=ipo,seed=2]"]


def test_a_training_figure_never_stands_in_for_a_validation_one(picks):
    pick = picks["by-accuracy"]
    with pytest.raises(StageError, match="validation_share"):
        picking.choose(pick, {candidate: {"accuracy": 1.0} for candidate in pick.needs.values()})
