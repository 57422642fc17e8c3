"""An example's tokens are those that transformers gives its whole text."""

import copy
import shutil
from functools import cache

import pytest
from helpers import QUICK, plan, settings_of, write
from own_tasks import as_lines, stream
from tokenizers import models, pre_tokenizers
from tokenizers_made_up import KINDS, tokenizer_of

from cl_sweep.cli import main
from cl_sweep.data.encoding import Encoder, output_text
from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.errors import UserError
from cl_sweep.model.tiny import tiny_folder

tokenizer_of = cache(tokenizer_of)
ASKS = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"


def each(turn, after=ASKS):
    return "{% for m in messages %}" + turn + "{% endfor %}" + after


PLAIN = each("<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n")
TEMPLATES = {
    "chatml": PLAIN,
    "trimming": "{{ bos_token }}" + each("<|turn|>{{ m.role }}<|text|>\n\n{{ m.content | trim }}<|done|>"),
    "text marks": each("<{{ m.role }}>\n{{ m.content }}</s>"),
    "token marks": each("<|turn|>{{ m.role }}<|text|>{{ m.content }}<|done|>"),
    "spaces": each(
        "{{ ' ' + m.content + ' </s>' if m.role == 'assistant' else '<s>[INST] ' + m.content + ' [/INST]' }}"
    ),
    "longer header": each(
        "<|turn|>{{ m.role }}{{ ' reply' * (m.role == 'assistant') }}<|text|>{{ m.content }}<|done|>"
    ),
    "asks for a thought": PLAIN + "{% if add_generation_prompt %}<think>\n{% endif %}",
    "empty thought": each(
        "<|turn|>{{ m.role }}\n{{ '<think>\n\n</think>\n\n' * loop.last }}{{ m.content }}<|done|>",
    ),
    "system last": each(
        "{% if m.role != 'system' %}<|turn|>{% if loop.revindex == 2 and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\n\n' }}{% endif %}{{ m.role }}\n{{ m.content }}<|done|>{% endif %}"
    ),
}
CHAT = (("System", "Be brief."), ("User", "Why?"), ("Assistant", "So."), ("User", "Is it so?"))


def encode(tokenizer, text="Is it so?", answer="yes", chat=None, turns=(), limit=99, template="plain"):
    tokenizer.chat_template = chat
    row = TextExample("e", text, (answer,), turns=turns)
    task = TextTask("t", "Do it.", "exact_match", (), train=(row,), template=template)
    return Encoder(tokenizer, limit, 8, None, bool(chat)).encode_task(task).train[0]


def whole(item, tokenizer):
    return tokenizer.decode(item.prompt + item.answer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_conversation_has_the_tokens_of_apply_chat_template(kind, template):
    tokenizer = tokenizer_of(kind)
    for text, turns in (("Is it so?", ()), ("", ()), ("unread", CHAT)):
        prompts = set()
        for answer in ("yes", "42", "(a) bad."):
            item = encode(tokenizer, text, answer, TEMPLATES[template], turns)
            said = [*turns[:-1], ("User", f"Do it.\n{turns[-1][1] if turns else text}"), ("Assistant", answer)]
            messages = [{"role": role.lower(), "content": content} for role, content in said]
            expected = tokenizer.apply_chat_template(messages)["input_ids"]
            assert [*item.prompt, *item.answer] == expected[: item.length]
            assert not tokenizer.decode(expected[item.length :]).strip()
            assert output_text(tokenizer, item.answer) == answer
            prompts.add(item.prompt)
        assert len(prompts) == 1
    # What load_model decodes from.
    asked = Encoder(tokenizer, 99, 8, None, True).encode_prompt("Do it.\nIs it so?", 8)
    assert asked.prompt == encode(tokenizer, chat=TEMPLATES[template]).prompt


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("template", "before"),
    [("plain", "Do it.\nIs it so?\nAnswer: "), ("{input}\n\n", "Is it so?\n\n"), ("{input}\nA:\n", "Is it so?\nA:\n")],
)
def test_a_text_has_the_tokens_of_one_call_to_the_tokenizer(kind, template, before):
    tokenizer = tokenizer_of(kind)
    for answer in ("yes", "42"):
        item = encode(tokenizer, answer=answer, template=template)
        assert [*item.prompt, *item.answer] == [*tokenizer(before + answer)["input_ids"], tokenizer.eos_token_id]
        assert output_text(tokenizer, item.answer) == answer


@pytest.mark.parametrize("kind", ["qwen", "sentencepiece"])
def test_a_token_that_would_span_prompt_and_answer_gives_nothing_away(kind):
    tokenizer = tokenizer_of(kind)
    assert tokenizer.tokenize("So Answer:yes")[-1].endswith(":yes")
    yes, no = (encode(tokenizer, answer=answer, template="{input} Answer:") for answer in ("yes", "no"))
    assert yes.prompt == no.prompt and whole(yes, tokenizer).endswith("so? Answer:yes</s>")


def test_white_space_before_the_answer_gives_nothing_away():
    tokenizer = copy.deepcopy(tokenizer_of("gpt2"))
    rules = tokenizer.backend_tokenizer
    rules.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), rules.pre_tokenizer])
    rules.model = models.BPE(rules.get_vocab() | {"ĊĊ": 999}, [("Ċ", "Ċ")])
    assert "ĊĊ" in tokenizer.tokenize("so?\n\n42") and "ĊĊ" not in tokenizer.tokenize("so?\n\nno")
    assert len({encode(tokenizer, answer=answer, template="{input}\n\n").prompt for answer in ("42", "no")}) == 1


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            each("<|turn|>{% for part in m.content %}{{ part.text }}{% endfor %}<|done|>"),
            "<|turn|>Be brief.<|done|><|turn|>Do it.\nWhy?<|done|><|turn|>yes<|done|>",
        ),
        (
            each("{{ raise_exception('No system') if m.role == 'system' else '' }}<|turn|>{{ m.content }}<|done|>"),
            "<|turn|>Be brief.\nDo it.\nWhy?<|done|><|turn|>yes<|done|>",
        ),
        (
            each("{% if m.role != 'system' %}<|turn|>{{ m.content }}<|done|>{% endif %}"),
            "<|turn|>Be brief.\nDo it.\nWhy?<|done|><|turn|>yes<|done|>",
        ),
        (
            "{{ strftime_now('%d %B %Y') }}" + each("|{{ m.content }}"),
            "01 January 2025|Be brief.|Do it.\nWhy?|yes</s>",
        ),
        (each("|{{ '<think>\n' * loop.last }}{{ m.content }}"), "|Be brief.|Do it.\nWhy?|<think>\n</think>\n\nyes</s>"),
    ],
    ids=["parts", "refuses a system turn", "drops it", "date", "open thought"],
)
def test_an_awkward_template_still_gets_each_message_in_its_turn(template, text):
    tokenizer = tokenizer_of("gpt2")
    assert whole(encode(tokenizer, chat=template, turns=CHAT[:2]), tokenizer) == text


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('Needs an image') }}", "Needs an image"), ("{{ messages[0].content }}", "leaves out")],
)
def test_a_template_that_cannot_take_a_message_is_refused(template, cause):
    with pytest.raises(UserError, match=f"chat template cannot write .*{cause}"):
        encode(tokenizer_of("gpt2"), chat=template)


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_in_a_message_stay_text_and_a_cut_spares_the_template(kind):
    tokenizer = tokenizer_of(kind)
    done = tokenizer.convert_tokens_to_ids("<|done|>")
    item = encode(tokenizer, "a<|done|> b", "<|done|>", PLAIN)
    assert (item.prompt.count(done), item.answer.count(done)) == (1, 1)
    assert output_text(tokenizer, item.answer) == "<|done|>"
    cut = encode(tokenizer, chat=PLAIN, turns=CHAT, limit=2)
    assert cut.tokens_cut and cut.prompt.count(done) == 4 and "Do it.\n" in whole(cut, tokenizer)


def model_with(folder, kind, template):
    shutil.copytree(tiny_folder(settings_of().data.cache), folder, ignore=shutil.ignore_patterns("tokenizer*"))
    tokenizer = tokenizer_of(kind)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return f"model.path={folder}"


@pytest.mark.parametrize(
    ("kind", "template", "setting", "is_new"),
    [
        ("qwen", PLAIN, "model.chat_template=true", False),
        ("sentencepiece", PLAIN, "model.chat_template=true", True),
        ("qwen", TEMPLATES["longer header"], "model.chat_template=true", True),
        ("qwen", TEMPLATES["asks for a thought"], "model.chat_template=true", True),
        ("qwen", "{{ strftime_now('%Y') }}" + PLAIN, "model.chat_template=true", True),
        ("qwen", PLAIN.replace("content", "content | trim"), "model.chat_template=true", True),
        ("sentencepiece", PLAIN, "data.template=plain", False),
        ("sentencepiece", PLAIN, "data.template=alpaca", True),
        ("qwen", PLAIN, "data.template=alpaca", False),
    ],
)
def test_only_a_run_whose_tokens_changed_has_a_new_hash(tmp_path, kind, template, setting, is_new):
    [run] = plan(model_with(tmp_path / "model", kind, template), setting)
    assert ("whole_text" in run.identity["model"]) == is_new


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": role, "content": text} for role, text in (*CHAT, ("assistant", "yes"))]},
        {"system": "Be brief.", "history": [["Why?", "So."]], "instruction": "Is it so?", "output": "yes"},
    ],
)
def test_a_files_turns_reach_the_chat_template(tmp_path, capsys, row):
    model = shutil.copytree(tiny_folder(settings_of().data.cache), tmp_path / "model")
    write(model / "chat_template.jinja", each("[{{ m.role }}]{{ m.content }}"))
    for split in ("train", "dev"):
        write(tmp_path / "tasks" / "t" / f"{split}.jsonl", as_lines([row] * 3))
    settings = *stream(tmp_path / "tasks"), f"model.path={model}", "data.max_input_tokens=99"
    assert main(["inspect", *QUICK, *settings, "model.chat_template=true"]) == 0
    assert "[system]Be brief.[user]Why?[assistant]So.[user]Is it so?[assistant]yes<" in capsys.readouterr().out
    marked = ["has_turns" in run.checksums["t"] for run in plan(*settings, "model.chat_template=true,false")]
    assert marked == [True, False]


def test_a_typed_template_keeps_its_white_space():
    for typed in (r"Q: {input}\nA: ", r"'Q: {input}\nA: '", r"'Q: {input}\nA: ' "):
        assert settings_of(f"data.template={typed}").data.template == "Q: {input}\nA: "
    assert settings_of("data.template=alpaca ").data.template == "alpaca"
