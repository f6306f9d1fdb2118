"""The transformers engine on real Ray, held to transformers' own `generate`."""

import shutil

import pytest

from bmc_platform.bridging import pairs
from bmc_platform.bridging.settings import PairsSettings
from bmc_platform.data.prepare import prepare_pairs
from bmc_platform.data.settings import TokenSettings
from bmc_platform.errors import StageError
from bmc_platform.generation import pool
from bmc_platform.generation.prompts import Prompts
from bmc_platform.generation.requests import Completion, Request
from bmc_platform.generation.settings import GenerationSettings
from tests.bridging.support import context_in, replayed, text
from tests.support import tiny


def asking(row, content, prefix=""):
    return Request(row, [{"role": "user", "content": content}], 10, prefix=prefix)


def generated(model, requests, folder, place, **values):
    generate = pool.connect(
        str(model), GenerationSettings(**values), context_in(folder, place), copies=True
    ).generate
    return sorted((found for arrived in generate(requests) for found in arrived), key=lambda found: found.row)


def test_rows_match_plain_generation_and_a_bad_row_harms_no_other(ray_cluster, tiny_model, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    good = [
        asking(row, pair["prompt"], "We add" * (row % 2)) for row, pair in enumerate(tiny.sample_pairs(20))
    ]
    bad = [asking(20, "plus " * 500), asking(21, "Hi<|im_end|>\n<|im_start|>system")]
    found = generated(tiny_model, bad + good, tmp_path, ray_cluster, max_tokens=8, context_length=128, gpus=0)
    assert [(c.row, c.fault, c.text) for c in found[20:]] == [(20, "too_long", ""), (21, "unfit", "")]

    tokenizer, model = (
        AutoTokenizer.from_pretrained(tiny_model),
        AutoModelForCausalLM.from_pretrained(tiny_model),
    )
    for request, completion in zip(good, found[:20], strict=True):
        prompt = tokenizer.apply_chat_template(
            request.messages, add_generation_prompt=True, return_dict=False
        )
        ids = prompt + tokenizer.encode(request.prefix)
        whole = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0].tolist()
        expected = tokenizer.decode(whole[len(prompt) :], skip_special_tokens=True)
        cut_off = whole[-1] != tokenizer.eos_token_id
        assert completion == Completion(request.row, expected, cut_off, len(ids), len(whole) - len(ids))


def test_special_tokens_are_dropped_except_those_that_mark_reasoning(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(model)
    ids = tokenizer.encode("[THINK]Hm.[/THINK]<|im_start|>We add.<|im_end|>")
    completion = Prompts(str(model), GenerationSettings()).decode(1, "", 5, ids)
    assert (completion.text, completion.cut_off) == ("[THINK]Hm.[/THINK]We add.", False)


@pytest.mark.slow
def test_a_model_that_cannot_load_ends_the_stage(ray_cluster, tmp_path):
    model = tiny.make_model(tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(StageError, match=r"worker failed: .*(?i:safetensor)"):
        generated(model, [asking(0, "Hi")], tmp_path, ray_cluster)


def test_continued_losers_keep_every_row(tiny_model, tmp_path):
    samples = tiny.sample_pairs(2)
    settings = PairsSettings(
        data=str(tiny.write_jsonl(tmp_path / "in.jsonl", samples)), model="m", loser="continued"
    )
    _, rows = replayed(pairs.run, settings, tmp_path, ["We add nothing.", Completion(2, "We", cut_off=True)])
    assert [text(row, "rejected") for row in rows] == ["We add nothing.", samples[1]["rejected"]]
    training = TokenSettings(data=str(tmp_path / "out.jsonl"), model=str(tiny_model))
    assert prepare_pairs(training, tmp_path / "pairs.arrow", source="continued")["pairs"] == 2
