"""Properties of plans and packs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform.training.examples import Example
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.packing import pack, plan
from tests.step import support

# Two token ids, so that responses often start alike.
ids = st.lists(st.integers(1, 2), min_size=1, max_size=9).map(np.array)
pairs = st.builds(lambda x, w, loser: Example(x, w, loser, np.zeros(len(w) + len(loser))), ids, ids, ids)


@given(st.lists(pairs, max_size=30), st.integers(1, 5), st.integers(1, 90), st.booleans())
def test_a_plan_gives_each_example_once_and_each_rank_equally_many_batches(examples, ranks, budget, shared):
    planned = plan(examples, ranks, budget, shared)
    groups = [group for own in planned for group in own]
    assert len(planned) == ranks and len({len(own) for own in planned}) == 1 and planned[0]
    assert sorted(index for group in groups for index in group) == list(range(len(examples)))
    for group in groups:
        assert len(group) <= 1 or (shared and sum(examples[index].tokens for index in group) <= budget)


def test_ranks_get_nearly_equal_tokens():
    examples = [Example.from_row(row) for row in support.make_rows(124, 600)]
    planned = plan(examples, 4, 8192)
    loads = [sum(examples[index].tokens for group in own for index in group) for own in planned]
    assert max(loads) < 1.03 * min(loads)
    assert len(planned[0]) == -(-sum(loads) // (4 * 8192))


@given(st.lists(pairs, min_size=1, max_size=4))
def test_every_scored_token_is_predicted_from_exactly_its_own_context(examples):
    batch = pack(examples)
    tokens, contexts = batch.input_ids[0].tolist(), []
    for length, path in batch.branches:
        assert path[-length:].tolist() == list(range(len(contexts), len(contexts) + length))
        contexts += [[tokens[at] for at in path[: end + 1]] for end in range(len(path) - length, len(path))]
    assert len(set(map(tuple, contexts))) == len(tokens) <= sum(example.tokens for example in examples)
    assert batch.position_ids[0].tolist() == [len(context) - 1 for context in contexts]
    seen = [[*contexts[batch.rows[at]], int(batch.targets[at])] for at in batch.predictions]
    responses = [(e.prompt, response) for e in examples for response in (e.chosen, e.rejected)]
    assert seen == [[*prompt, *y[: end + 1]] for prompt, y in responses for end in range(len(y))]


def test_what_the_responses_share_is_computed_once():
    pair = Example(np.array([1, 2]), np.array([3, 4, 5, 9]), np.array([3, 4, 6, 7, 9]), np.zeros(9))
    batch = pack([pair])
    assert batch.input_ids.tolist() == [[1, 2, 3, 4, 5, 6, 7]]
    assert len(batch.targets) == pair.tokens == 7


def test_a_pairs_log_probabilities_do_not_depend_on_its_neighbours():
    model = PackedModel(support.make_model())
    examples = [Example.from_row(row) for row in support.make_rows()]
    for example, together in zip(examples, support.score(model, examples), strict=True):
        assert together == pytest.approx(support.score(model, [example])[0], abs=1e-5)
