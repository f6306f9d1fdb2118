import queue
import random
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

pytest.importorskip("transformers", minversion="5.21")  # its continuous batching differs before that

from bmc_platform.errors import UserError
from bmc_platform.generation import engine_batching, engine_model
from bmc_platform.generation.engine import Engine
from bmc_platform.generation.engine_types import Request
from tests.engine import oracle


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def model(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def engine(tiny_model, tokenizer):
    with Engine(tiny_model, tokenizer, stop_ids=(), device="cpu", threads=1, max_length=1500) as engine:
        assert engine.batches
        yield engine


@pytest.fixture
def passes(monkeypatch):
    """The pieces of every pass through the model."""
    seen, forward = [], engine_model.forward_together

    def recording(model, batch):
        seen.append(batch.pieces)
        return forward(model, batch)

    monkeypatch.setattr(engine_model, "forward_together", recording)
    return seen


def test_greedy_answers_are_the_models_own(engine, model, tokenizer, passes):
    requests = [Request(prompt, 5 + index % 40) for index, prompt in enumerate(oracle.prompts(80))]
    requests.append(Request(oracle.prompts(2)[1] * 12, 20))
    for request, result in zip(requests, engine.generate(requests), strict=True):
        oracle.assert_greedy(model, request, result)
        assert (result.finish_reason, result.completion_tokens) == ("length", request.max_tokens)
    assert max(map(len, passes)) > 1


def test_a_seeded_answer_does_not_depend_on_its_neighbours(engine):
    requests = [
        Request(prompt, 12, temperature=0.9, top_p=0.8, seed=seed)
        for seed, prompt in enumerate(oracle.prompts(20))
    ]
    together = engine.generate(requests)
    assert together == [engine.submit(request).result() for request in requests]
    assert engine.submit(replace(requests[0], seed=99)).result() != together[0]
    unseeded = engine.generate([replace(requests[0], seed=None)] * 2)
    assert unseeded[0] != unseeded[1]


def test_scores_are_the_models_own_also_on_a_shared_prompt(engine, model):
    prompts = [*oracle.prompts(12), oracle.prompts(2)[1] * 9]
    requests = [
        Request(prompt, index % 3, temperature=2, logprobs=3, prompt_logprobs=None if index == 1 else 2)
        for index, prompt in enumerate(prompts)
    ]
    for request, result in zip(requests, engine.generate(requests), strict=True):
        ids = [*request.prompt_ids, *result.token_ids]
        first = len(request.prompt_ids) if request.prompt_logprobs is None else 1
        scores = result.prompt_logprobs + result.logprobs
        assert [score.token_id for score in scores] == ids[first:]
        for score, row in zip(scores, oracle.logprobs(model, ids)[first - 1 :], strict=False):
            assert score.logprob == pytest.approx(row[score.token_id].item(), abs=1e-4)
            expected = row.topk(len(score.top)).values.tolist()
            assert [logprob for _, logprob in score.top] == pytest.approx(expected, abs=1e-4)


def test_a_shared_opening_is_computed_once(engine, passes):
    opening = oracle.prompts(2, seed=5)[1][:65]
    engine.generate([Request([*opening, last], 1) for last in range(2, 12)])
    assert sum(len(piece.ids) for pieces in passes for piece in pieces) == 64 + 10 * 2


def test_choices_are_scored_on_one_computation_of_their_question(engine, model, passes):
    question = oracle.prompts(2, seed=6)[1][:64] * 10
    engine.generate([Request([*question, 5], 1)])  # leaves the question in the cache, with no scores
    passes.clear()
    requests = [Request([*question, last, 7], 0, prompt_logprobs=1) for last in range(2, 6)]
    for request, result in zip(requests, engine.generate(requests), strict=True):
        oracle.assert_prompt_scores(model, request, result)
    sizes = [len(piece.ids) for pieces in passes for piece in pieces]
    assert sum(sizes) <= len(question) + 4 * 3
    assert max(sizes) <= engine_batching.TOKENS_PER_PASS


def test_a_request_cancelled_while_scoring_leaves_no_wrong_scores_to_borrow(engine, model, monkeypatch):
    question = oracle.prompts(2, seed=7)[1][:64] * 10
    engine.generate([Request([*question, 5], 1)])  # leaves the question in the cache, with no scores
    request = Request([*question, *range(3, 203)], 0, prompt_logprobs=1)
    forward, submitted = engine_model.forward_together, queue.SimpleQueue()

    def cancelling(model, batch):
        monkeypatch.undo()
        submitted.get().cancel()
        cancelled.set()
        return forward(model, batch)

    cancelled = threading.Event()
    monkeypatch.setattr(engine_model, "forward_together", cancelling)
    submitted.put(engine.submit(request))
    assert cancelled.wait(30)
    other = Request([*question, 9, 7], 0, prompt_logprobs=1)
    oracle.assert_prompt_scores(model, other, engine.submit(other).result())


def test_a_shared_opening_takes_room_in_a_pass_only_once(tiny_model, tokenizer, model, passes):
    opening = oracle.prompts(2, seed=8)[1][:64] * 8
    requests = [Request([*opening, last], 8) for last in range(2, 14)]
    with Engine(tiny_model, tokenizer, stop_ids=(), device="cpu", threads=1, cache_tokens=1500) as small:
        for request, result in zip(requests, small.generate(requests), strict=True):
            oracle.assert_greedy(model, request, result)
    assert max(map(len, passes)) == len(requests)


def test_drafts_save_passes_when_the_answer_repeats(engine, passes):
    result = engine.submit(Request([5, 6, 7], 100, logit_bias={9: 100})).result()
    assert result.token_ids == [9] * 100
    assert len(passes) < 40


def test_penalties_keep_tokens_from_repeating(engine):
    result = engine.submit(Request([5, 6, 7], 60, presence_penalty=50, frequency_penalty=50)).result()
    assert len(set(result.token_ids)) == 60


def test_a_stop_token_ends_the_answer(tiny_model, tokenizer, engine):
    request = Request([5, 6, 7], 30, temperature=1, seed=0)
    tokens = engine.submit(request).result().token_ids
    with Engine(tiny_model, tokenizer, stop_ids={tokens[9]}, device="cpu") as stopping:
        result = stopping.submit(request).result()
    end = tokens.index(tokens[9])
    assert (result.finish_reason, result.token_ids) == ("stop", tokens[: end + 1])
    assert result.text == tokenizer.decode(tokens[:end], skip_special_tokens=True)


def test_a_stream_adds_up_to_the_answer_and_holds_no_stop_string(engine):
    request = Request([5, 6, 7], 60, temperature=1, seed=1, logprobs=0)
    whole = engine.submit(request).result().text
    stop, parts = whole[30:35], []
    result = engine.submit(replace(request, stop=[stop]), lambda *part: parts.append(part)).result()
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(text for text, _ in parts) == result.text
    assert [score for _, scores in parts for score in scores] == result.logprobs


def test_bad_requests_fail_alone(engine, model):
    good = Request(oracle.prompts(2)[1], 8)
    bad = [Request([5] * 1500, 4), Request([], 4), Request([10**6], 4), Request([5], 4, top_p=2)]
    raising = engine.submit(good, lambda *_: 1 / 0)
    *refused, result = engine.generate([*bad, good])
    assert [each.finish_reason for each in refused] == ["too_long", "error", "error", "error"]
    assert "ZeroDivisionError" in raising.result().error
    oracle.assert_greedy(model, good, result)


def test_a_request_that_breaks_the_pass_spares_those_that_share_its_prompt(engine, model, monkeypatch):
    forward, submitted = engine_model.forward_together, threading.Event()

    def breaking(model, batch):
        submitted.wait()
        if any(383 in piece.ids[60:] for piece in batch.pieces):
            raise RuntimeError("out of memory")
        return forward(model, batch)

    monkeypatch.setattr(engine_model, "forward_together", breaking)
    opening = oracle.prompts(2, seed=9)[1]
    requests = [Request([5], 4), Request([*opening, 383], 4), Request([*opening, 7], 4, logprobs=0)]
    futures = [engine.submit(request) for request in requests]
    submitted.set()
    assert "out of memory" in futures[1].result().error
    for index in (0, 2):
        oracle.assert_greedy(model, requests[index], futures[index].result())
    first = futures[2].result().logprobs[0]
    assert first.logprob == pytest.approx(oracle.logprobs(model, [*opening, 7])[-1].max().item(), abs=1e-4)


def test_an_answer_ends_with_the_context(engine):
    result = engine.submit(Request([5] * 1495, 100)).result()
    assert (result.finish_reason, result.completion_tokens) == ("length", 5)


def test_cancelling_stops_the_work(engine, passes):
    started, cancelled = threading.Event(), threading.Event()
    future = engine.submit(Request([5], 1400, temperature=1), lambda *_: (started.set(), cancelled.wait()))
    started.wait()
    assert future.cancel()
    cancelled.set()
    engine.generate([Request([6], 3)])
    assert len(passes[-1]) == 1


def test_answers_take_turns_when_memory_is_short(tiny_model, tokenizer, engine):
    requests = [
        Request(prompt, 70, temperature=1, seed=seed, prompt_logprobs=0)
        for seed, prompt in enumerate(oracle.prompts(8))
    ]
    with Engine(tiny_model, tokenizer, stop_ids=(), device="cpu", cache_tokens=300) as small:
        *results, oversized = small.generate([*requests, Request([5] * 400, 1)])
    assert [result.token_ids for result in results] == [each.token_ids for each in engine.generate(requests)]
    assert all(len(result.prompt_logprobs) == result.prompt_tokens - 1 for result in results)
    assert oversized.finish_reason == "too_long"


@pytest.mark.parametrize("seed", range(3))
def test_answers_stay_right_through_sharing_drafts_and_cancelling_in_a_full_cache(
    seed, tiny_model, tokenizer, model
):
    chance = random.Random(seed)
    requests = [
        Request(prompt, chance.randrange(1, 90), prompt_logprobs=chance.choice([None, 0, 1]))
        for prompt in chance.choices(oracle.prompts(12, seed), k=40)
    ]
    with Engine(tiny_model, tokenizer, stop_ids=(), device="cpu", threads=1, cache_tokens=400) as small:
        futures = [small.submit(request) for request in requests]
        for index in range(0, 40, 4):
            futures[index].add_done_callback(lambda _, other=futures[index + 1]: other.cancel())
        for index, (request, future) in enumerate(zip(requests, futures, strict=True)):
            if index % 4 != 1:
                oracle.assert_greedy(model, request, future.result(timeout=120))
                oracle.assert_prompt_scores(model, request, future.result())


def test_the_cache_takes_memory_only_for_the_work_in_hand(tiny_model, tokenizer, engine, passes):
    before = psutil.Process().memory_info().rss
    with Engine(tiny_model, tokenizer, stop_ids=(), device="cpu", threads=1, cache_tokens=2**21) as large:
        for first in range(2, 42):
            large.generate([Request([first] * 1024, 1)])
        assert psutil.Process().memory_info().rss - before < 2**28
    used = {block for pieces in passes for piece in pieces for block in piece.blocks}
    assert len(used) < 2 * engine_batching.MOST_IDLE_BLOCKS


def test_a_fault_in_the_loop_ends_every_answer(tiny_model, tokenizer, monkeypatch):
    monkeypatch.setattr(engine_batching.SharingScheduler, "schedule_batch", lambda *_: 1 / 0)
    with Engine(tiny_model, tokenizer, stop_ids=(), device="cpu") as broken:
        assert broken.submit(Request([5], 3)).result(timeout=60).error == "the engine has stopped"
        assert not broken.alive


def test_a_process_with_an_open_engine_ends_in_silence(tiny_model):
    script = f"""
import transformers
from bmc_platform.generation.engine import Engine, Request
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained({str(tiny_model)!r})
engine = Engine({str(tiny_model)!r}, tokenizer, stop_ids=(), device="cpu", cache_tokens=100)
engine.generate([Request([first] * 40, 60) for first in range(5)])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_answer_that_outgrows_memory_with_a_draft_ends(tiny_model, tokenizer):
    with Engine(tiny_model, tokenizer, stop_ids=(), device="cpu", cache_tokens=100) as small:
        result = small.submit(Request([5, 6, 7], 500, logit_bias={9: 100})).result(timeout=120)
    assert result.finish_reason == "too_long"


def test_diverged_weights_give_an_error_and_no_text(tiny_model, tokenizer, tmp_path):
    broken = AutoModelForCausalLM.from_pretrained(tiny_model)
    broken.model.norm.weight.data.fill_(torch.nan)
    broken.save_pretrained(tmp_path)
    with Engine(tmp_path, tokenizer, stop_ids=(), device="cpu") as engine:
        assert "not finite" in engine.submit(Request([5], 3)).result().error
    assert engine.submit(Request([5], 3)).result().error == "the engine has stopped"


def test_a_context_past_the_models_is_refused(tiny_model, tokenizer):
    with pytest.raises(UserError, match="4096"):
        Engine(tiny_model, tokenizer, stop_ids=(), max_length=5000)


def test_a_checkpoint_with_missing_weights_is_refused(model, tokenizer, tmp_path):
    kept = {name: weight for name, weight in model.state_dict().items() if "layers.1.mlp" not in name}
    model.save_pretrained(tmp_path, state_dict=kept)
    with pytest.raises(UserError, match=r"lacks model\.layers\.1\.mlp"):
        Engine(tmp_path, tokenizer, stop_ids=())
