"""A run's hash follows every file that can change its result, and no other."""

import json
import shutil
import sys

import pytest
from helpers import hash_of, plan, settings_of, write

from cl_sweep.model.loading import load_tokenizer
from cl_sweep.model.tiny import tiny_folder
from cl_sweep.sweep.freeze import FrozenCode

PART = "from cl_sweep.methods import Method\nclass Mine(Method): ...\n"
# The plug-in's module, what it imports, and the helper that is edited. `a` and `b` are two config folders.
LAYOUTS = {
    "a folder without __init__": ("a/my_part", "from my_tools.helper import X", "a/my_tools/helper"),
    "a module from such a folder": ("a/my_part", "from my_tools import helper", "a/my_tools/helper"),
    "nested folders": ("a/my_part", "import my_tools.deep.helper", "a/my_tools/deep/helper"),
    "the plug-in in such a folder": ("a/my_pack/part", "from . import helper", "a/my_pack/helper"),
    "one folder in two places": ("a/my_pack/part", "from .helper import X", "b/my_pack/helper"),
    "a second config folder": ("a/my_part", "import my_helper", "b/my_helper"),
    "inside a function": ("b/my_part", "def later():\n    import my_helper", "a/my_helper"),
    "by name": ("a/my_part", "import importlib; importlib.import_module('my_helper')", "a/my_helper"),
    "elsewhere on the path": ("a/my_part", "import my_helper", "library/my_helper"),
    "through another helper": ("a/my_part", "import my_between", "b/my_tools/last"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_editing_a_helper_makes_a_new_run_and_a_job_gets_the_helper_too(tmp_path, layout):
    part, imports, helper = LAYOUTS[layout]
    target = ".".join([*part.split("/")[1:], "Mine"])
    write(tmp_path / "a" / "method" / "mine.yaml", f"name: mine\n_target_: {target}")
    write(tmp_path / f"{part}.py", f"{imports}\n{PART}")
    write(tmp_path / "b" / "my_between.py", "import my_tools.last")
    sys.path.append(str(tmp_path / "library"))
    folders, hashes = [tmp_path / "a", tmp_path / "b"], []
    for name, content in [(helper, "X = 1"), ("a/my_tools/plots", "Y = 1"), (helper, "X = 2")]:
        write(tmp_path / f"{name}.py", content)
        hashes.append(hash_of("method=mine", config_dirs=folders))
    assert hashes[0] == hashes[1] != hashes[2]
    frozen = FrozenCode(plan("method=mine", config_dirs=folders), folders, tmp_path / "code")
    assert {str(name): content for name, content in frozen.files.items()}[f"{helper.partition('/')[2]}.py"] == b"X = 2"


def test_a_module_that_only_passes_a_class_on_counts_too(tmp_path):
    write(tmp_path / "method" / "mine.yaml", "name: mine\n_target_: my_front.Mine")
    write(tmp_path / "my_part.py", PART)
    hashes = set()
    for value in (1, 2):
        write(tmp_path / "my_front.py", f"from my_part import Mine\nMine.strength = {value}")
        hashes.add(hash_of("method=mine", config_dirs=[tmp_path]))
    assert len(hashes) == 2


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(tiny_folder(settings_of().data.cache), tmp_path / "model")


def behaviour(folder):
    tokenizer = load_tokenizer(folder)
    return tokenizer.eos_token_id, tokenizer("A bird!")["input_ids"]


@pytest.mark.parametrize(
    ("name", "versions"),
    [
        ("special_tokens_map.json", [{"eos_token": "!"}, {"eos_token": "?"}]),
        ("added_tokens.json", [{"bird": 257}, {"A b": 257}]),
    ],
)
def test_a_list_of_tokens_that_changes_the_tokenizer_changes_the_hash(model, name, versions):
    hashes, behaviours = [hash_of(f"model.path={model}")], [behaviour(model)]
    for content in versions:
        write(model / name, json.dumps(content))
        hashes.append(hash_of(f"model.path={model}"))
        behaviours.append(behaviour(model))
    assert len(set(hashes)) == len(set(map(repr, behaviours))) == 3


def test_a_list_that_repeats_the_other_files_keeps_the_hash(model):
    write(model / "special_tokens_map.json", json.dumps({"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}))
    write(model / "added_tokens.json", json.dumps({"<|endoftext|>": 256}))
    assert hash_of(f"model.path={model}") == hash_of()


def test_a_list_that_transformers_does_not_read_keeps_the_hash(model):
    config = json.loads((model / "tokenizer_config.json").read_text())
    write(model / "tokenizer_config.json", json.dumps(config | {"added_tokens_decoder": {}}))
    before = hash_of(f"model.path={model}"), behaviour(model)
    write(model / "special_tokens_map.json", json.dumps({"eos_token": "!"}))
    assert (hash_of(f"model.path={model}"), behaviour(model)) == before


def test_an_adapter_beside_the_weights_changes_the_hash(model):
    write(model / "adapter_config.json", "{}")
    assert hash_of(f"model.path={model}") != hash_of()


@pytest.mark.parametrize(
    ("header", "row", "setting", "released", "was_read_rightly"),
    [
        ("text,label", "row {0},{1}", "data.holdout=2", "b6ae28efb7d0", True),
        ("text,label,notes", "row {0},00{1},mine", "seed=42", "ecf6198b36fd", True),
        ("prompt,answer", "row {0},{0}.5", "seed=42", "e9b0d02b7674", True),
        ("instruction,input,output", "Say.,{0},f({0}) + x", "seed=42", "69eee5438a45", True),
        ("instruction,input,output", "Say.,{0},f({0}) + x", "data.max_input_tokens=4", "c9e47201234c", False),
        ("text,label", "row {1},{1}", "seed=42", "78071c3cbb8e", False),
        ("text,label", "row {0},{1}.0", "seed=42", "dfbc8024fbd1", False),
        ("question,passage,answer", "row {0},text,{1}", "seed=42", "ceae04d40692", False),
        ("prompt,answer", "row {0},So #### {0}", "seed=42", "b4345097b6a4", False),
    ],
)
def test_a_task_keeps_its_released_hash_unless_it_was_misread(
    tmp_path, header, row, setting, released, was_read_rightly
):
    write(tmp_path / "t" / "train.csv", header + "\n" + "".join(row.format(at, at % 3) + "\n" for at in range(10)))
    settings = "stream=files", f"stream.path={tmp_path}", "probe.source=memory", setting
    assert (hash_of(*settings) == released) == was_read_rightly
