import pytest
from helpers import refusal, write
from hypothesis import given
from hypothesis import strategies as st

from cl_sweep.metrics import backward_transfer, overall_performance, score_answer
from cl_sweep.metrics.scorers import exact_match, rouge_l, rouge_l_unicode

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


@pytest.mark.parametrize(
    ("metric", "output", "reference", "score"),
    [
        *[
            ("choice", output, "B\nA reason.", 100)
            for output in ("B", " (B) pun", "B. Other", "b)", "b", "**B**", "B中")
        ],
        *[("choice", output, "A", 0) for output in ("B\nA", "", "Answer: A", "a cat", "A's", "AB", "A1")],
        ("choice", "true", "True", 100),
        *[("final_number", output, "2 + 3 = 5\n#### 1,200", 100) for output in ("$1200.00.", "1 or 1,200", "1.2e3")],
        ("final_number", "#### 1200\nQ: 7", "1200", 100),
        *[("final_number", output, "-5", 100) for output in ("x = -5", "\u22125", "-$5", "(-5)")],
        *[("final_number", output, "-5", 0) for output in ("5", "10-5", "", "-5 and 6", "-50")],
        *[("final_number", output, "0.5", 100) for output in ("1/2", ".5", "It is 0.50")],
        ("final_number", "1,2,3", "3", 100),
        ("final_number", "1/0", "0", 100),
        ("final_number", "9" * 5000, "9", 0),
        ("final_number", "wednesday", "Wednesday", 100),
        ("final_number", "Friday", "Wednesday", 0),
        *[
            ("final_number", output, r"So $\boxed{\frac{1}{7}}$.", 100)
            for output in ("1/7", r"\boxed{\dfrac17}, as 7 * 3 = 21", r"It is \(\frac{2}{14}\).", r"\boxed{x = 1/7}")
        ],
        *[
            ("final_number", output, r"So $\boxed{\frac{1}{7}}$.", 0)
            for output in ("7", r"\boxed{\frac{3}{7}}", r"\boxed{-\frac{1}{7}}", r"\boxed{2\frac{1}{7}}", r"\boxed{}")
        ],
        *[
            ("final_number", output, "#### 1200", 100)
            for output in (r"\boxed{1{,}200 \text{ cm}^2} or 3", "#### Step 1\n\\boxed{\\$1200}", r"1200^\circ")
        ],
        *[
            ("final_number", output, "2", 0)
            for output in (r"\sqrt{2}", "5^2", r"$2\pi$", r"\frac{x}{2}", r"\boxed{2i}")
        ],
        *[
            ("final_number", output, "18", 100)
            for output in (
                *map(r"\boxed{{{}}}".format, (r"18\,\mathrm{cm}", r"18~\text{cm}", "18 m", "18 km/h", "€18", "18°")),
                *map(r"\boxed{{{}}}".format, (r"\text{Total} = 18", r"9 \times 2 = 18", r"\textbf{(A)}\ 18")),
                *(r"x\approx18", r"x&=18\end{align}", r"\boxed{}. It is 18", r"\boxed{18", "It is 18 m^2."),
            )
        ],
        *[
            ("final_number", rf"\boxed{{{output}}}", rf"\boxed{{{reference}}}", 0)
            for output, reference in (
                (r"4\text{ or }5", "45"),
                ("1 1/2", "11/2"),
                ("30, 150", "30150"),
                (r"4:30\text{ a.m.}", r"4:30\text{ p.m.}"),
                (r"5\text{ million}", "5"),
                (r"x<2\text{ or }x>3", r"x<2\text{ and }x>3"),
                ("2x+y=5", "3x+y=5"),
                ("x=1, y=2", "x=3, y=2"),
            )
        ],
        ("final_number", r"It is $2 \sqrt{3}$.", r"It is $5 \sqrt{3}$.", 0),
        ("final_number", r"x = 3\sqrt2.", r"\boxed{3 \sqrt{2}}", 100),
        ("final_number", r"\boxed{(2, 5)}", r"\boxed{\left(1, 5\right)}", 0),
        ("final_number", r"\boxed{(1,5)}", r"\boxed{\left(1, 5\right)}", 100),
        ("final_number", r"\boxed{\text{even}} for 3", r"\boxed{\text{odd}} for 3", 0),
        ("token_f1", "The cat, sat!", "a cat sat down", 80),
        ("token_f1", "cat cat", "cat dog", 50),
        ("token_f1", "", "cat", 0),
        ("token_f1", "The", "an", 100),
        ("identical", "8.0", "8", 0),
        ("identical", "a", "A", 0),
        ("exact_match_no_punctuation", "Society  Culture.", "Society & Culture", 100),
        ("edit_similarity", "return x + 1", "return y + 10", 88),
        ("edit_similarity", "f ( 0 , 'a' , '' )", "f ( <NUM_LIT> , '<STR_LIT:a>' , '<CHAR_LIT>' )", 100),
        ("edit_similarity", "", "<STR_LIT>", 0),
        ("rouge_l_trace", "a b", "a b a c", 80),
        ("rouge_l_trace", "A B", "a b", 0),
        ("rouge_l_trace", ".", "a", 0),
        ("rouge_l_trace", "a " + "x " * 1500, "a", 100 * 2 / 3),
    ],
    ids=lambda value: str(value)[:20],
)
def test_worked_values(metric, output, reference, score):
    assert score_answer(metric, output, [reference]) == pytest.approx(score, abs=1e-5)


def test_sari():
    assert score_answer("sari", "a b e", ["a b f"], "a b c d") == pytest.approx(75)
    assert score_answer("sari", "A b, f", ["a b , f"], "a b c d") == 100
    # The example in the documentation of Hugging Face's metric.
    references = ["About 95 species are currently known .", "About 95 species are now accepted ."]
    references.append("95 species are now accepted .")
    found = score_answer("sari", "About 95 you now get in .", references, "About 95 species are currently accepted .")
    assert found == pytest.approx(26.9536, abs=1e-4)


OWN = """
def lengths(output, references, source):
    return 100.0 * min(len(source), len(references[0]) * 3) / 12
def share(output, references): return 1.0
def too_much(output, references): return 101
def broken(output): return 0
"""


def own_metric(tmp_path, name):
    write(tmp_path / "conf" / "my_metrics.py", OWN)
    write(tmp_path / "tasks" / "t" / "train.csv", "input,output\n" + "".join(f"six {n}0,four{n}\n" for n in range(6)))
    stream = write(tmp_path / "stream.yaml", f"path: tasks\nmetric: {{_target_: my_metrics.{name}}}\n")
    return "--config-dir", tmp_path / "conf", "stream=files", f"stream.path={stream}", "method=none"


def test_a_users_own_metric_scores_the_run_and_its_code_is_part_of_the_identity(study, tmp_path):
    arguments = own_metric(tmp_path, "lengths")
    first = study.run(*arguments)
    assert first.result["op"] == 50
    write(tmp_path / "conf" / "my_metrics.py", OWN + "EDITED = True")
    assert study.run(*arguments).result["hash"] != first.result["hash"]


@pytest.mark.parametrize(
    ("name", "words"),
    [("share", "multiply it by 100"), ("too_much", "gave 101"), ("broken", "TypeError"), ("absent", "Cannot import")],
)
def test_a_faulty_metric_is_refused_before_training(study, tmp_path, capsys, monkeypatch, name, words):
    monkeypatch.setattr("cl_sweep.model.build.load_backbone", lambda *_: pytest.fail("weights were loaded"))
    assert words in refusal(capsys, study.arguments(*own_metric(tmp_path, name)))
