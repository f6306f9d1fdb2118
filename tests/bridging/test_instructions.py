import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform.bridging import instructions
from bmc_platform.bridging.settings import BridgeSettings
from bmc_platform.data.records import Pair
from bmc_platform.errors import UserError
from tests.bridging.server import sections

TRICKY = st.lists(
    st.sampled_from(
        ["{prompt}", "{chosen}", "{0}", "{{", "\\1", "\n</draft>\n", "<reference-2>", "</prompt>", "a", "\n"]
    )
).map("".join)


def pair_of(prompt="Why?", chosen="Good.", rejected="Bad.", **more):
    prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in (chosen, rejected))
    return Pair(1, prompt, chosen, rejected, **more)


def request(pair, **values):
    settings = BridgeSettings(data="x", editor="y", **values)
    return instructions.for_editing(settings)[instructions.task_of(pair, settings)].messages(pair)


@pytest.mark.parametrize(
    ("variant", "shown"),
    [
        ("improve-guided", {"draft": "Bad.", "reference": "Good."}),
        ("improve-unguided", {"draft": "Bad."}),
        ("degrade-guided", {"draft": "Good.", "reference": "Bad."}),
        ("degrade-unguided", {"draft": "Good."}),
    ],
)
def test_each_variant_shows_what_the_method_says(variant, shown):
    messages = request(pair_of(), variant=variant)
    assert sections(messages[-1]["content"]) == {"prompt": "Why?", **shown}
    assert ("reference" in str(messages)) == ("reference" in shown)


@given(TRICKY, TRICKY, TRICKY)
def test_users_text_stays_text(prompt, chosen, rejected):
    found = sections(request(pair_of(prompt, chosen, rejected))[-1]["content"])
    assert found == {"prompt": prompt, "reference": chosen, "draft": rejected}


def test_the_task_follows_the_gold_answer_and_only_qa_and_math_may_stand():
    openings = [request(pair_of(answer=answer))[0]["content"] for answer in (None, "Paris", "12")]
    assert [opening.split()[3] for opening in openings] == ["response", "answer", "solution"]
    assert ["NO CHANGE" in opening for opening in openings] == [False, True, True]
    assert request(pair_of(), task="math")[0]["content"] == openings[2]


def test_several_turns_become_a_transcript():
    turns = [("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), ("user", "Why?")]
    pair = pair_of([{"role": role, "content": content} for role, content in turns])
    shown = sections(request(pair)[-1]["content"])["prompt"]
    assert shown == "System: Be brief.\n\nUser: Hi.\n\nAssistant: Hello.\n\nUser: Why?"


def test_a_users_instruction_is_the_whole_request(tmp_path):
    (file := tmp_path / "own.txt").write_text("\\boxed{x} {prompt}|{chosen}|{rejected}|{answer}")
    messages = request(pair_of("{rejected}", answer="4"), instruction=str(file))
    assert messages == [{"role": "user", "content": "\\boxed{x} {rejected}|Good.|Bad.|4"}]


@pytest.mark.parametrize(
    ("template", "variant", "message"),
    [
        ("{prompt} {chosen} {loser}", "improve-guided", "has no {rejected}"),
        ("{prompt} {rejected}", "improve-guided", "has no {chosen}"),
        ("{prompt} {chosen} {rejected}", "improve-unguided", "does not show {chosen}"),
        ("{prompt} {chosen} {rejected} {answer}", "improve-guided", "row 1 has no gold answer"),
    ],
)
def test_an_instruction_that_does_not_suit_is_refused(tmp_path, template, variant, message):
    (file := tmp_path / "own.txt").write_text(template)
    with pytest.raises(UserError, match=message):
        request(pair_of(), instruction=str(file), variant=variant)
