import pytest
from hypothesis import given
from hypothesis import strategies as st

from cl_sweep.metrics import backward_transfer, exact_match, overall_performance, rouge_l, rouge_l_unicode

scores = st.floats(0, 100)
matrices = st.integers(2, 6).flatmap(
    lambda n: st.tuples(*(st.lists(scores, min_size=k, max_size=k) for k in range(1, n + 1)))
)


@pytest.mark.parametrize("rows", [[[60], [80, 70], [50, 65, 90]], [[60, None, None], [None, 70, None], [50, 65, 90]]])
def test_worked_example(rows):
    assert overall_performance(rows) == pytest.approx(68.33, abs=0.005)
    assert backward_transfer(rows) == -7.5


def test_bwt_is_undefined_for_one_stage():
    assert backward_transfer([[60]]) is None
    assert (overall_performance([[60, 80]]), backward_transfer([[60, 80]])) == (70, None)


@pytest.mark.parametrize("rows", [[], [[60], [80]], [[60], [None, 70]]])
def test_a_missing_score_is_an_error_and_never_a_zero(rows):
    with pytest.raises(ValueError, match="score"):
        overall_performance(rows)


@given(matrices, st.floats(-10, 10))
def test_a_shift_moves_op_and_leaves_bwt(rows, shift):
    shifted = [[score + shift for score in row] for row in rows]
    assert overall_performance(shifted) == pytest.approx(overall_performance(rows) + shift, abs=1e-9)
    assert backward_transfer(shifted) == pytest.approx(backward_transfer(rows), abs=1e-9)


@given(matrices)
def test_op_is_what_was_learned_plus_what_was_transferred(rows):
    learned, tasks = sum(row[-1] for row in rows), len(rows)
    assert tasks * overall_performance(rows) == pytest.approx(learned + (tasks - 1) * backward_transfer(rows), abs=1e-9)


@pytest.mark.parametrize(("output", "score"), [("World", 100), (" wORLD\n", 100), ("World Sports", 0), ("", 0)])
def test_exact_match_trims_and_folds_case(output, score):
    assert exact_match(output, ["World"]) == score


@pytest.mark.parametrize("rouge", [rouge_l, rouge_l_unicode])
def test_rouge_stems_and_takes_the_best_reference(rouge):
    # The common subsequence "cat run" is 2 of 3 and 2 of 4 words.
    assert rouge("The cats running", ["dogs bark", "a cat runs home"]) == pytest.approx(100 * 2 * 2 / 7)


@pytest.mark.parametrize("answer", ["今天天气很好", "Добрый день", "صباح الخير", "नमस्ते दुनिया", "👍"])
def test_a_right_answer_scores_100_in_any_script(answer):
    assert rouge_l_unicode(answer, [answer]) == 100
    assert rouge_l(answer, [answer]) == 0  # the benchmarks keep the published scorer


def test_partial_answers_in_other_scripts():
    assert rouge_l_unicode("今天很好", ["今天天气很好"]) == pytest.approx(80)
    assert rouge_l_unicode("ДОБРЫЙ вечер!", ["Добрый день"]) == pytest.approx(50)
