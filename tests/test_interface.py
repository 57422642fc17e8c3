"""What a method can do through its hooks, what that costs, and what it is told when it goes wrong."""

import shutil
from collections import Counter

import pytest
import torch
from helpers import LEARNS, ROOT, advance_to, hash_of, plan, refusal, runner_for, write, write_plugin
from models import outputs_in_plain_peft
from safetensors.torch import load

import cl_sweep
from cl_sweep.cli import main
from cl_sweep.errors import UserError
from cl_sweep.methods.ewc import Ewc
from cl_sweep.methods.olora import OLora
from cl_sweep.model.engines import sampler
from cl_sweep.model.fast.engine import PackedEngine
from cl_sweep.report.exports import public_result
from cl_sweep.store import migrate

WITH_MEMORY = "_target_: my_method.Mine\nmemory: ${memory}"


def trained(study, *overrides):
    """A model and a task, after the first task's steps."""
    runner = advance_to(runner_for(study, "method=none", *overrides), 0, "end")
    return runner.model, runner.stage, runner


@pytest.mark.parametrize("micro_batch", ["null", "1"])
def test_a_loss_on_the_logits_is_a_mean_over_the_batchs_tokens_however_it_is_split(study, micro_batch):
    model, task, _ = trained(study, f"compute.micro_batch_size={micro_batch}")
    batch = task.examples[:5]
    doubled = model.gradient(batch, lambda logits, item: 2 * model.cross_entropy(logits, item), dropout=False)
    torch.testing.assert_close(doubled, 2 * model.gradient(batch, dropout=False), atol=1e-5, rtol=1e-4)
    assert doubled.abs().max() > 0.1 and not model.gradient([]).any()


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_logits_and_losses_are_those_of_transformers(study, path):
    model, task, runner = trained(study, f"compute.path={path}")
    batch = task.examples[:6]
    for item, logits, loss in zip(batch, model.logits(batch), model.losses(batch), strict=True):
        ids = torch.tensor([item.prompt + item.answer])
        expected = runner.learner.adapter.model(input_ids=ids).logits[0, len(item.prompt) - 1 : -1]
        torch.testing.assert_close(logits, expected.detach(), atol=1e-4, rtol=0)
        assert loss.item() == pytest.approx(model.cross_entropy(expected, item).mean().item(), abs=1e-4)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_growing_changes_no_logit_and_frozen_pairs_never_change(study, path, device):
    model, task, runner = trained(study, f"compute.path={path}", f"compute.device={device}", "model.precision=fp32")
    untrained = runner_for(study, "method=none", f"compute.device={device}", "model.precision=fp32")
    before, pair = (
        model.logits(task.examples[:2]),
        [part.detach().clone() for part in vars(model.layers()[0]).values() if torch.is_tensor(part)],
    )
    with runner.calling("end_task"):
        model.grow()
    torch.testing.assert_close(model.logits(task.examples[:2]), before, atol=1e-5, rtol=0)
    assert model.layers()[0].A.abs().max().item() == pytest.approx(64**-0.5, rel=0.02)

    advance_to(runner, 1, "end")
    layer = model.layers()[0]
    assert layer.frozen_A.equal(pair[0]) and layer.frozen_B.equal(pair[1]) and layer.B.any()
    after = model.logits(task.examples[:2])
    with model.without_adapter():
        torch.testing.assert_close(model.logits(task.examples[:2]), untrained.learner.logits(task.examples[:2]))
    torch.testing.assert_close(model.logits(task.examples[:2]), after)


def test_other_weights_are_put_back_exactly_even_after_an_error(study):
    model, _, _ = trained(study)
    before = model.weights.detach().clone()
    with pytest.raises(KeyError), model.using(2 * before):
        assert model.weights.equal(2 * before)
        raise KeyError
    assert model.weights.equal(before)


def test_a_gradient_can_be_edited_layer_by_layer(study, tmp_path):
    code = """
        class Mine(Method):
            def observe(self, model, batch, step):
                gradient = model.gradient(batch)
                for layer in model.layers(gradient):
                    if layer.name.endswith("q_proj"):
                        layer.B.zero_()
                model.update(gradient)
    """
    weights = load(study.run(*write_plugin(tmp_path, code)).adapter)
    moved = {name.split(".")[-3] for name, values in weights.items() if "lora_B" in name and values.any()}
    assert moved == {"v_proj"}


def test_sampling_follows_the_temperature_and_the_nucleus():
    logits, rows = torch.tensor([[0.1, 0.6, 0.3]]).log().expand(4000, 3), range(4000)
    for temperature, top_p, chances in [
        (1, 1, [0.1, 0.6, 0.3]),
        (1, 0.7, [0, 2 / 3, 1 / 3]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
    ]:
        drawn = Counter(sampler(temperature, top_p, rows)(logits, rows).tolist())
        assert [drawn[token] / 4000 for token in range(3)] == pytest.approx(chances, abs=0.02)
        assert (drawn[0] == 0) == (top_p < 1)


def test_generated_text_is_seeded_and_the_same_on_both_paths_in_any_batches(study):
    texts = []
    for setting in ("compute.path=auto", "compute.path=plain", "compute.score_tokens=1"):
        model, task, runner = trained(study, setting)
        prompts = ["Once upon", "Once upon", task.examples[0]]
        texts.append([model.generate(prompts, 12, temperature=1.0) for _ in range(2)])
        assert model.generate(task.examples[:3]) == runner.learner.generate(task.examples[:3])
    assert texts[0] == texts[1] == texts[2]
    assert texts[0][0] != texts[0][1] and texts[0][0][0] != texts[0][0][1]


def test_a_memory_of_generated_answers_is_what_the_passes_replay(study, tmp_path):
    code = """
        class Mine(Method):
            def remember(self, model, task):
                hardest = model.losses(task.examples).topk(self.memory.share(task)).indices.tolist()
                chosen = [task.examples[row] for row in hardest]
                return [task.example(item.input, text) for item, text in zip(chosen, model.generate(chosen))]
    """
    write_plugin(tmp_path, code, WITH_MEMORY)
    runner = runner_for(
        study, *LEARNS, "method=mine", "schedule=end", "schedule.passes=1", config_dirs=[tmp_path / "conf"]
    )
    advance_to(runner, 0, "score")
    assert len({item.id for item in runner.memory} - {item.id for item in runner.stage.examples}) == 5
    assert [item.references[0] for item in runner.memory] == runner.learner.generate(runner.memory)
    assert {item.prompt for item in runner.memory} <= {item.prompt for item in runner.stage.examples}
    advance_to(runner, 1, "end")
    assert runner.costs["replay"].tokens == sum(item.length for item in runner.memory)


def test_the_weights_that_are_evaluated_leave_training_alone_and_are_the_ones_saved(study, tmp_path):
    code = """
        class Mine(Method):
            def end_task(self, model, task):
                if task.index == 0:
                    self.first = model.weights.detach().clone()

            def weights_for(self, model, task):
                return self.first
    """
    none, mine = study.run(*LEARNS, "method=none"), study.run(*LEARNS, *write_plugin(tmp_path, code))
    assert mine.losses == none.losses
    rows = mine.predictions["after-03/01-animal.jsonl"]
    assert rows == none.predictions["after-01/01-animal.jsonl"] != none.predictions["after-03/01-animal.jsonl"]
    assert outputs_in_plain_peft(mine.path / "adapter", "animal", rows) == [row["output"] for row in rows]


def test_weights_for_each_task_give_an_adapter_for_each(study, tmp_path):
    code = """
        class Mine(Method):
            def __init__(self):
                self.kept = {}

            def end_task(self, model, task):
                self.kept[task.name] = model.weights.detach().clone()

            def weights_for(self, model, task):
                return self.kept[task.name]
    """
    run = study.run(*LEARNS, *write_plugin(tmp_path, code))
    assert run.result["bwt"] == 0 < run.result["op"]
    for name in ("01-animal", "02-place", "03-mood"):
        rows = run.predictions[f"after-03/{name}.jsonl"]
        assert outputs_in_plain_peft(run.path / "adapter" / name, name[3:], rows) == [row["output"] for row in rows]


def test_every_pass_through_the_model_is_counted_whoever_makes_it(study, tmp_path, monkeypatch):
    code = """
        class Mine(Method):
            def begin_task(self, model, task):
                model.fisher(task.examples[:2])

            def observe(self, model, batch, step):
                model.gradient(self.memory.sample(step))
                model.logits(batch)
                model.update(model.gradient(batch) + model.gradient(batch[:2]))

            def penalty(self, model, replaying):
                model.losses(self.task.examples[:1])

            def end_task(self, model, task):
                model.update(model.gradient(task.previous_examples))

            def weights_for(self, model, task):
                model.losses(task.examples[:3])
                return model.weights
    """
    passed = []
    hidden = PackedEngine._hidden  # where every pass begins

    def spy(engine, batch, *rest, **options):
        passed.extend(batch)
        return hidden(engine, batch, *rest, **options)

    monkeypatch.setattr(PackedEngine, "_hidden", spy)
    run = study.run(*write_plugin(tmp_path, code), "schedule=gate")
    assert sum(run.tokens.values()) == sum(item.length for item in passed)
    none = study.run("method=none")
    assert run.tokens["train"] == none.tokens["train"] < run.tokens["method"]


def test_altered_copies_of_the_batch_are_its_training_and_a_method_can_log(study, tmp_path):
    code = """
        class Mine(Method):
            def observe(self, model, batch, step):
                gradient = model.gradient([self.task.example(item.input, item.references[0]) for item in batch])
                model.log(norm=gradient.norm(), loss=-1)
                model.update(gradient)
    """
    mine, none = study.run(*write_plugin(tmp_path, code)), study.run("method=none")
    assert (mine.losses, mine.tokens, mine.adapter) == (none.losses, none.tokens, none.adapter)
    assert all(step["norm"] > 0 for step in mine.steps)


def test_the_batch_has_its_own_masks_and_loss_whatever_gradients_come_before(study, tmp_path):
    code = """
        class Mine(Method):
            def observe(self, model, batch, step):
                model.gradient([item for item in self.task.examples if item not in batch][:4])
                first = model.gradient(batch)
                assert first.equal(model.gradient(batch))
                model.update(first)
    """
    mine, none = study.run(*write_plugin(tmp_path, code)), study.run("method=none")
    assert (mine.losses, mine.adapter) == (none.losses, none.adapter)


def test_a_pass_inside_a_loss_has_no_dropout(study):
    model, task, _ = trained(study, "lora.dropout=0.5")
    batch, seen = task.examples[:3], []

    def loss(logits, item):
        seen.extend(model.logits([item]))
        return model.cross_entropy(logits, item)

    assert model.gradient(batch, loss).any()
    torch.testing.assert_close(seen, model.logits(batch), atol=1e-4, rtol=0)


def test_a_memory_that_is_bound_to_another_list_still_gets_what_remember_returns(study, tmp_path):
    code = """
        class Mine(Method):
            def remember(self, model, task):
                self.memory = self.memory[:1]
                return task.examples[:2]
    """
    write_plugin(tmp_path, code, WITH_MEMORY)
    runner = advance_to(runner_for(study, "method=mine", "memory.fraction=0.25", config_dirs=[tmp_path / "conf"]), 2)
    assert [item.task for item in runner.method.memory] == ["animal", "place", "place"]


def test_what_weights_for_does_to_the_weights_is_undone(study, tmp_path):
    code = """
        class Mine(Method):
            def weights_for(self, model, task):
                model.weights = 0 * model.weights
                return model.weights
    """
    mine, none = study.run(*write_plugin(tmp_path, code)), study.run("method=none")
    assert mine.losses == none.losses and not any(values.any() for values in load(mine.adapter).values())


def test_generation_costs_its_prompt_and_its_output(study):
    model, _, runner = trained(study)
    model.generate(["12345", "678"], max_new_tokens=1)
    assert runner.costs["method"].tokens == 8 + 2


def test_the_costs_table_shows_passes_that_are_neither_training_nor_replay(study, capsys):
    ewc, _ = study.sweep("method=ewc,none")
    assert ewc.tokens["method"] == pytest.approx(ewc.tokens["train"] / 3, rel=0.1)  # two tasks, once each
    assert main(["tables", str(study.output_dir)]) == 0
    lines = (study.output_dir / "tables" / "costs.csv").read_text(encoding="utf-8-sig").splitlines()
    column = lines[0].split(",").index("other_tokens")
    assert [float(line.split(",")[column]) for line in lines[1:]] == [0, ewc.tokens["method"]]


def test_a_step_that_takes_no_gradient_still_has_its_true_loss_and_the_run_says_that_it_never_trained(study, tmp_path):
    code = "class Mine(Method):\n    def observe(self, model, batch, step): pass"
    idle, none = study.run(*write_plugin(tmp_path, code), "lora.dropout=0"), study.run("method=none", "lora.dropout=0")
    assert idle.losses[0] == pytest.approx(none.losses[0], abs=1e-5) and idle.steps[3]["l2"] == 0
    assert "never called model.update" in idle.result["warnings"][0]


@pytest.mark.parametrize(
    ("body", "file", "words"),
    [
        (
            "def begin_tasks(self, model, task): pass",
            "",
            "Mine.begin_tasks is unknown, and would be ignored. Did you mean 'begin_task'",
        ),
        ("def _observe(self, model, batch, step): pass", "", "Did you mean 'observe'"),
        ("def on_finish(self, model): super().on_finish(model)", "", "Mine.on_finish is no hook"),
        (
            "def update(self, model): pass\n    def end_task(self, model, task): model.update(0)",
            "",
            "Mine.update is no hook",
        ),
        ("def state_dict(self): return {}", "", "Mine.state_dict is no hook"),
        ("need_memory = True", "", "Did you mean 'needs_memory'"),
        ("needs_memory = True", "", "needs a memory, and has none"),
        ("def remember(self, model, task): return []", "", "needs a memory, and has none"),
        ("def end_task(self, model, task): len(self.memory)", "", "uses self.memory, but has none"),
        ("def end_task(self, model, task): self.memory.sample(1)", "", "uses self.memory, but has none"),
        ("def remember(self, model, task): return task.examples", "memory: ${memory}", "room for 2"),
        ("def end_task(self, model, task): self.memory = list(task.examples)", "memory: ${memory}", "room for 2"),
        ("def remember(self, model, task): return [1]", "memory: ${memory}", "holds examples"),
        ("strength: float = 1", "", "@dataclass"),
        ("pass", "strenght: 1", "'strenght' is unknown"),
        (
            "def observe(self, model, batch, step): model.update(model.gradient(batch).sum())",
            "",
            "a gradient has shape ()",
        ),
        (
            "def observe(self, model, batch, step): model.gradient(batch, lambda z, e: z.mean())",
            "",
            "each answer token",
        ),
        ("def observe(self, model, batch, step): model.grow()", "", "belongs in begin_task"),
        ("def penalty(self, model, replaying): return model.weights.detach().sum()", "", "live weights"),
        ("def weights_for(self, model, task): pass", "", "weights to evaluate is a NoneType"),
        ("def end_task(self, model, task): model.set_weights(model.weights / 0)", "", "not finite"),
        ("def end_task(self, model, task): model.generate('text')", "", "list of texts"),
        ("def observe(self, model, batch): pass", "", "should be defined as observe(self, model, batch, step)"),
        ("def observe(self, batch, model, step): pass", "", "should be defined as observe(self, model, batch, step)"),
        ("strength = 1.0", "strength: 2", "give it a type"),
        ("pass", "memory: true", "Write `memory: ${memory}`"),
        ("pass", "schedule: gate", "type schedule=NAME"),
        ("def penalty(self, model, replaying): return 0.0", "", "tensor of one number"),
        ("def observe(self, model, batch, step): model.update(model.gradient(batch) / 0)", "", "Nor is the gradient"),
        ("def weights_for(self, model, task): model.update(model.gradient(task.batch(1)))", "", "would be undone"),
        ("def end_task(self, model, task): __import__('copy').deepcopy(model)", "", "model.using"),
        ("def end_task(self, model, task): self.anchor = model.weights.detach()", "", "add .clone()"),
        ("def end_task(self, model, task): self.anchor = model.weights.detach().numpy()", "", "add .copy()"),
        ("def __init__(self): self.draw = __import__('random').Random(0).random", "", "Mine.draw cannot be saved"),
        ("def choose_batch(self, model, step): return []", "", "empty batch"),
        ("def end_task(self, model, task): self.anchor = model.weights.clone()", "", "Mine.anchor cannot be saved"),
        ("def end_task(self, model, task): self.rule = lambda: 1", "", "Mine.rule cannot be saved"),
    ],
)
def test_an_authors_slip_is_named(study, tmp_path, capsys, body, file, words):
    arguments = write_plugin(tmp_path, f"class Mine(Method):\n    {body}", f"_target_: my_method.Mine\n{file}")
    assert words in refusal(capsys, study.arguments(*arguments))


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("method=agem method.memory=null", "needs a memory"),
        ("method=mix ~method.memory", "needs a memory"),
        ("method=olora method.strength=-1", "method.strength=-1 is not valid"),
        ("method=olora method.strength=high", "method.strength=high is not valid"),
        ("method=olora +method.strenght=1", "Did you mean 'method.strength'"),
        ("method=agem method.samples=0", "method.samples=0 is not valid"),
        ("method=olora method._target_=cl_sweep.replay.KlCue", "subclass of cl_sweep.methods.Method"),
    ],
)
def test_bad_settings_of_a_method_are_refused_before_anything_is_written(study, capsys, argument, words):
    assert words in refusal(capsys, study.arguments(*argument.split()))
    assert not study.output_dir.exists()


def test_a_fields_default_is_a_key_and_part_of_the_identity(tmp_path):
    code = """
        @dataclass
        class Mine(Method):
            needed: int
            strength: "float" = 2
            days: tuple[int, ...] = (1, 2)
            anchor: "Tensor" = field(init=False, default=None)

            def end_task(self, model, task):
                self.helper()

            def helper(self): pass
    """
    write_plugin(tmp_path, code, "_target_: my_method.Mine\nneeded: 1")
    runs = plan("method=mine", "method.strength=2.0,3,2", config_dirs=[tmp_path / "conf"])
    assert [run.identity["method"]["algorithm"] for run in runs] == [
        {"_target_": "my_method.Mine", "needed": 1, "strength": strength, "days": [1, 2]} for strength in (2, 3)
    ]


def test_a_schedules_misspelt_hook_is_refused_as_a_methods_is(study, tmp_path, capsys):
    code = "class Mine(Schedule):\n    def after_steps(self, step, prober): pass"
    arguments = write_plugin(tmp_path, code, "_target_: my_method.Mine\nmemory: ${memory}\nreplay: ${replay}")
    assert "Did you mean 'after_step'" in refusal(capsys, study.arguments(*arguments))


@pytest.mark.parametrize(("cls", "changed"), [(OLora, "olora"), (Ewc, "ewc")])
def test_raising_a_methods_version_makes_new_runs_of_it_alone(monkeypatch, cls, changed):
    names = ("none", "gate", "ewc", "olora")
    before = {name: hash_of(f"method={name}") for name in names}
    monkeypatch.setattr(cls, "version", 2)
    assert [name for name in names if hash_of(f"method={name}") != before[name]] == [changed]


def test_a_later_field_at_its_old_value_orphans_no_run(monkeypatch):
    monkeypatch.setitem(migrate.LATER_KEYS, ("cl_sweep.methods.olora.OLora", "norm_strength"), 0)
    assert "norm_strength" not in plan("method=olora")[0].identity["method"]["algorithm"]
    assert hash_of("method=olora", "method.norm_strength=1") != hash_of("method=olora")


def test_the_tutorials_method_reaches_a_table_and_is_none_at_strength_0(study, capsys):
    folder = ROOT / "docs" / "examples" / "tutorial"
    none = study.run("method=none")
    without, lwf = (study.run("-cd", folder, "method=my_lwf", f"method.strength={value}") for value in (0, 1))
    assert none.adapter == without.adapter != lwf.adapter
    assert main(["tables", str(study.output_dir)]) == 0
    assert "My LwF [strength=1]" in capsys.readouterr().out


def test_weights_by_task_that_the_method_does_not_add_are_refused_before_training(study, capsys, tmp_path):
    assert study.main(*write_plugin(tmp_path, "class Mine(Method):\n    weights_by_task = ('keys',)")) == 1
    assert "'keys' is none of them" in capsys.readouterr().err


def test_a_run_is_not_loaded_with_a_router_that_has_been_edited(study, tmp_path):
    code = "class Mine(Method):\n    def route_tokens(self, model, layer, x): return x[..., :1] * 0 + {}"
    run = study.run(*write_plugin(tmp_path, code.format(1)), "stream.orders=[[mood]]", "train.epochs=1")
    assert len(cl_sweep.load_model(run.path).generate(["Hi"], 2)) == 1
    write_plugin(tmp_path, code.format(0.25))
    [copy] = run.path.parent.glob("plugins/*")
    with pytest.raises(UserError, match=f"has been edited.\n.* {copy} first on sys.path"):
        cl_sweep.load_model(run.path)


def test_a_warning_at_every_step_is_given_once_also_with_a_shared_first_task(study, tmp_path):
    code = "class Mine(Method):\n    def after_update(self, model, gradient, step, replaying): model.warn('Mind.')"
    study.run("method=none", "train.epochs=1")
    run = study.run(*write_plugin(tmp_path, code), "train.epochs=1")
    assert run.reused and run.result["warnings"] == ["Mind."]
    assert [event["message"] for event in run.trace if event["event"] == "warning"] == ["Mind."]


def test_a_relative_model_path_is_found_from_another_folder_and_after_a_move(study, tmp_path, monkeypatch):
    shutil.copytree(plan()[0].model_folder, tmp_path / "project" / "models" / "mine")
    monkeypatch.chdir(tmp_path / "project")
    run = study.run("model.path=./models/mine", "method=none", "stream.orders=[[mood]]", "train.epochs=1")
    monkeypatch.chdir(tmp_path)
    outputs = cl_sweep.load_model(run.path).generate(["Hi"], 2)
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    assert cl_sweep.load_model(run.path).generate(["Hi"], 2) == outputs
    assert str(tmp_path) not in str(public_result(run.result))


def test_a_loaded_model_has_the_room_for_answers_that_its_run_had(study, tmp_path):
    write(tmp_path / "tasks" / "t.csv", "input,output\n" + "".join(f"{at},{at} {'word ' * 10}\n" for at in range(5)))
    run = study.run("stream=files", f"stream.path={tmp_path / 'tasks'}", "method=none", "train.epochs=1")
    limit = run.result["data"]["t"]["max_new_tokens"]
    assert (
        cl_sweep.load_model(run.path)._encoder.max_new_tokens
        == limit
        > run.result["identity"]["eval"]["max_new_tokens"]
    )
