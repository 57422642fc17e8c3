"""method=a+b."""

import pytest
import torch
from helpers import advance_to, hash_of, plan, refusal, runner_for, settings_of, write_plugin
from models import TWO_STEPS

from cl_sweep.cli import main
from cl_sweep.errors import UserError

BRIEF = (*TWO_STEPS, "train.warmup_steps=0")


@pytest.mark.parametrize(
    ("one", "other"), [("ewc", "mix"), ("magmax", "migu"), ("magmax", "tasl"), ("migu", "tasl"), ("lwf", "olora")]
)
def test_both_act_and_neither_alone_is_the_same(study, one, other):
    runs = study.sweep(*BRIEF, f"method={one},{other},{one}+{other}")
    assert len({run.adapter for run in runs}) == 3 and not any(run.result["warnings"] for run in runs)


def test_without_its_term_a_part_leaves_the_other_bit_for_bit(study):
    both, alone = study.run(*BRIEF, "method=mix+lwf", "method.lwf.strength=0"), study.run(*BRIEF, "method=mix")
    assert (both.losses, both.adapter, both.tokens) == (alone.losses, alone.adapter, alone.tokens)
    assert (both.result["method"], both.result["label"]) == ("lwf+mix", "LwF + Mixed replay")
    # Its config.yaml is the same run.
    assert main(["-cd", str(both.path), "-cn", "config"]) == 0 and len(study.finished()) == 2


def test_penalties_add_up_and_a_teacher_is_taken_after_the_adapter_has_grown(study):
    runner = advance_to(runner_for(study, *BRIEF, "method=clora+lwf+olora"), 1)
    olora, clora, lwf = runner.methods
    assert lwf.teacher.equal(runner.model.weights) and runner.learner.adapter.frozen_rank == 8
    parts = [method.penalty(runner.model, False) for method in (olora, clora)]
    torch.testing.assert_close(runner.method.penalty(runner.model, False), sum(parts))


def test_migu_masks_the_gradient_of_a_penalty_too(study):
    runner = advance_to(runner_for(study, *BRIEF, "method=migu+olora"), 1)
    before = runner.model.layers()[0].A.detach().clone()
    runner.advance()  # B is 0, so all of A's gradient is the penalty's
    assert (before != runner.model.layers()[0].A).any(dim=1).sum() == 3


def test_a_dense_merge_beside_a_router_is_refused_before_it_trains(study):
    with pytest.raises(UserError, match=r"lose the router's weights\. Use method\.merge=factors"):
        runner_for(study, "method=magmax+moelora").advance()


def test_what_is_mixed_in_is_not_offered_to_a_reservoir_again(study):
    runner = advance_to(runner_for(study, *BRIEF, "method=derpp+mix"), 1, "end")
    assert runner.methods[0].seen == 16


def test_keys_reach_their_method_in_either_spelling_and_the_order_of_names_does_not_count():
    assert hash_of("method=ewc+mix") == hash_of("method=mix+ewc") != hash_of("method=ewc+mix", "memory.fraction=0.5")
    for key in ("method.strength=5", "method.ewc.strength=5"):
        alone, both = (run.settings.method.algorithm for run in plan("method=ewc,ewc+mix", key))
        assert alone["strength"] == both["ewc"]["strength"] == 5
    settings = settings_of("method=forever+olora", "method.days=[1,3]")
    assert settings.schedule.algorithm["clock"]["ladder"] == [1, 3] and settings.schedule.replay.closing
    assert settings.method.default_grid.count("method.olora.strength=") == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("method=lwf+agem", "both define the training step"),
        ("method=olora+ewc", "ewc would compare unrelated weights"),
        ("method=olora+nlora", "both start the adapter anew"),
        ("method=mix+ssr", "both choose the batch"),
        ("method=magmax+sure", "both choose the weights that are evaluated"),
        ("method=sure+tasl", "would miss the merge of tasl"),
        ("method=moelora+olora", "the router of moelora"),
        ("method=ewc+gate", "Type schedule=gate"),
        ("method=ewc+joint", "joint cannot be combined"),
        ("method=ewc+ewc", "names a method twice"),
        ("method=ewc+mx", "Did you mean 'mix'"),
        ("method=ewc+lwf method.strength=1", "method.ewc.strength or method.lwf.strength"),
        ("method=ewc+mix method.mix.shar=1", "Did you mean 'method.mix.share'"),
        ("method=ewc+mix method.mix.share=2", "method.mix.share=2 is not valid"),
        ("method=mix+olora adapter=full", "needs LoRA's pair"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_with_the_reason(study, capsys, settings, words):
    assert words in refusal(capsys, study.arguments(*settings.split()))


def test_a_class_that_inherits_two_methods_is_refused(study, capsys, tmp_path):
    code = """from cl_sweep.methods.lwf import Lwf
from cl_sweep.methods.olora import OLora
class Mine(OLora, Lwf): pass"""
    assert "which hides that of Lwf" in refusal(capsys, study.arguments(*write_plugin(tmp_path, code)))


def test_a_plugin_combines_but_has_to_say_that_it_starts_the_adapter_anew(study, capsys, tmp_path):
    code = "class Mine(Method):\n    def begin_task(self, model, task): model.reset()"
    assert study.main(*write_plugin(tmp_path, code), *BRIEF, "method=mine+ewc") == 1
    assert "restarts_adapter = True" in "".join(capsys.readouterr())
