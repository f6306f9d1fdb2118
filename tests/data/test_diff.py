import Levenshtein
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform.data.diff import edit_distance, marked_words, token_diff
from bmc_platform.data.summary import diff_text

ids = st.lists(st.sampled_from([0, 1, 2, 3, 70_000, 2_000_000]), max_size=80)


def wagner_fischer(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


def gaps(mask):
    """How many tokens of the diff lie before, between and after the matched ones."""
    return [len(run) for run in "".join(map(str, mask)).split("0")]


@given(ids, ids)
def test_the_diff_is_what_a_minimal_alignment_leaves_unmatched(chosen, rejected):
    chosen_diff, rejected_diff = token_diff(chosen, rejected)
    matched = [
        [token for token, differs in zip(tokens, mask, strict=True) if not differs]
        for tokens, mask in ((chosen, chosen_diff), (rejected, rejected_diff))
    ]
    assert matched[0] == matched[1]
    cost = sum(map(max, gaps(chosen_diff), gaps(rejected_diff)))
    assert cost == wagner_fischer(chosen, rejected)
    assert edit_distance(chosen, rejected) == cost / max(len(chosen), len(rejected), 1)


@given(ids, ids)
def test_ties_go_as_levenshtein_breaks_them_from_loser_to_winner(chosen, rejected):
    expected = [1] * len(chosen), [1] * len(rejected)
    operations = Levenshtein.editops(rejected, chosen)
    for in_rejected, in_chosen, size in Levenshtein.matching_blocks(operations, rejected, chosen):
        expected[0][in_chosen : in_chosen + size] = expected[1][in_rejected : in_rejected + size] = [0] * size
    assert token_diff(chosen, rejected) == expected


def test_an_insertion_marks_only_the_winner_and_a_deletion_only_the_loser():
    assert token_diff([5, 6, 7], [5, 7]) == ([0, 1, 0], [0, 0])
    assert token_diff([5, 7], [5, 6, 7]) == ([0, 0], [0, 1, 0])
    assert token_diff([5, 8, 7], [5, 6, 7]) == ([0, 1, 0], [0, 1, 0])


@given(*[st.text("ab 中文.\n_", max_size=30)] * 2)
def test_marked_words_rebuild_both_texts(before, after):
    runs = marked_words(before, after)
    assert "".join(text for kind, text in runs if kind != "added") == before
    assert "".join(text for kind, text in runs if kind != "removed") == after


def test_an_edit_is_shown_by_words_and_stays_text():
    marked = marked_words("It is [red]five\x1b apples.", "It is [red]six\x1b apples.")
    assert diff_text(marked).plain == "It is [red][-five-]{+six+}\\x1b apples."
    assert marked_words("我爱猫", "我爱狗") == [["same", "我爱"], ["removed", "猫"], ["added", "狗"]]
