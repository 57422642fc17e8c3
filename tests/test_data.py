import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from helpers import settings_of, write

from cl_sweep.data.download import blob_id, fetch
from cl_sweep.data.encoding import Encoder
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import Selection, TextExample, TextTask, select_rows
from cl_sweep.errors import UserError
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.model.tiny import tiny_folder

CONTENT = b'{"some": "bytes"}'
WHOLE = ("recipe=paper", "train.limit=null", "eval.split=dev")


@pytest.fixture
def tokenizer():
    return load_tokenizer(tiny_folder(settings_of().data.cache))


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write({"/short": CONTENT[:5], "/other": CONTENT.upper()}.get(self.path, CONTENT))

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def load(*overrides):
    settings, sources = settings_of(*overrides), Sources()
    return {task.name: task for task in sources.load(settings, sources.checksums(settings))}


def encode(tokenizer, text, references=("yes",), labels=(), limit=448, context=None, chat=False):
    task = TextTask(
        "t", "Do it.", "exact_match", labels, train=(TextExample("e", text, references, where="f.csv, row 2"),)
    )
    return Encoder(tokenizer, limit, 128, context, chat).encode_task(task).train[0]


def test_blob_ids_are_gits():
    assert blob_id(b"hello\n") == "ce013625030ba8dba906f756967f9e9ca394464a"


def test_a_download_is_cached_and_a_damaged_cache_is_fetched_again(server, tmp_path):
    assert fetch("good", blob_id(CONTENT), server, tmp_path) == CONTENT
    assert fetch("absent", blob_id(CONTENT), server, tmp_path) == CONTENT
    [cached] = (tmp_path / "data").iterdir()
    cached.write_bytes(b"rot")
    assert fetch("good", blob_id(CONTENT), server + "/", tmp_path) == CONTENT == cached.read_bytes()


@pytest.mark.parametrize(("path", "words"), [("absent", "404"), ("short", "IncompleteRead"), ("other", "damaged")])
def test_a_broken_download_leaves_no_cache(server, tmp_path, path, words):
    with pytest.raises(UserError, match=rf"(?s){words}.*data\.mirror"):
        fetch(path, blob_id(CONTENT), server, tmp_path)
    assert not [found for found in tmp_path.rglob("*") if found.is_file()]


def test_many_jobs_that_start_together_share_one_whole_cache(tmp_path):
    content = CONTENT * 50_000
    write(tmp_path / "mirror" / "file", content)
    with ThreadPoolExecutor(8) as jobs:
        fetched = [jobs.submit(fetch, "file", blob_id(content), str(tmp_path / "mirror"), tmp_path) for _ in range(16)]
    assert {job.result() for job in fetched} == {content}
    assert [path.read_bytes() for path in (tmp_path / "data").iterdir()] == [content]


def test_a_mirror_may_be_a_folder(tmp_path):
    write(tmp_path / "my mirror" / "a" / "b.json", CONTENT)
    assert fetch("a/b.json", blob_id(CONTENT), str(tmp_path / "my mirror"), tmp_path / "cache") == CONTENT


def test_the_template(tokenizer):
    item = encode(tokenizer, "some input", references=("first", "second"))
    assert tokenizer.decode(item.prompt) == "Do it.\nsome input\nAnswer:"
    assert tokenizer.decode(item.prompt[: item.shared]) == "Do it.\n"
    assert tokenizer.decode(item.answer) == " first<|endoftext|>"
    assert (item.score("second"), item.max_new_tokens) == (100, 128)


def test_only_the_middle_of_the_input_is_cut_whatever_the_answers_length(tokenizer):
    item = encode(tokenizer, "abc" + "-" * 100 + "yz", references=("long " * 200,), limit=5)
    assert tokenizer.decode(item.prompt) == "Do it.\nabcyz\nAnswer:"
    assert (item.tokens_cut, len(item.answer)) == (100, 1002)
    assert encode(tokenizer, "abcde", limit=5).tokens_cut == 0


def test_a_label_task_decodes_its_longest_label_plus_2(tokenizer):
    assert encode(tokenizer, "x", labels=("yes", "perhaps")).max_new_tokens == len(" perhaps") + 2


@pytest.mark.parametrize("chat", [False, True])
def test_text_that_looks_like_a_special_token_stays_text(tokenizer, chat):
    tokenizer.chat_template = "<|endoftext|>{{ messages[0].content }}|bot:{{ messages[1].content }}"
    item = encode(tokenizer, "a <|endoftext|> {x}", references=("<|endoftext|>",), chat=chat)
    assert (item.prompt + item.answer).count(tokenizer.eos_token_id) == 1 + chat
    if chat:
        assert (
            tokenizer.decode(item.prompt + item.answer)
            == "<|endoftext|>Do it.\na <|endoftext|> {x}|bot:" + "<|endoftext|>" * 2
        )


def test_an_answer_beyond_the_context_names_its_row(tokenizer):
    with pytest.raises(UserError, match=r"f\.csv, row 2: .* answer of 302 exceed the model's context of 200"):
        encode(tokenizer, "x", references=("y" * 300,), context=200)


def test_the_holdout_takes_rows_beyond_the_limit_first():
    rows = [TextExample(str(at), str(at), ("a",)) for at in range(20)]

    def select(limit, holdout):
        return select_rows(TextTask("t", "", "exact_match", ()), rows, rows[:4], Selection(limit, holdout, 3))

    assert select(10, 5).train == select(10, 0).train
    tight = select(18, 5)
    assert (len(tight.train), tight.holdout) == (15, select(10, 5).holdout)
    assert not set(tight.train) & set(tight.holdout)
    assert (len(tight.scored), tight.scored_in_train) == (3, 3)


def test_scoring_the_holdout_leaves_training_alone_and_probes_apart():
    usual = load("data.holdout=12")["mood"]
    tuning = load("data.holdout=12", "eval.split=holdout", "eval.limit=9")["mood"]
    assert tuning.train == usual.train
    assert (tuning.scored, tuning.holdout, tuning.scored_in_train) == (usual.holdout[:9], usual.holdout[9:], 0)


def test_the_demos_splits_share_no_sentence():
    for split in ("dev", "test"):
        assert [task.scored_in_train for task in load(*WHOLE, f"eval.split={split}").values()] == [0, 0, 0]


def test_long_seq(real_data, tokenizer):
    tasks = load(*WHOLE, "stream=long_seq")
    assert [len(tasks[name].train) for name in ("cb", "copa", "yahoo")] == [250, 400, 1000]
    assert (len(tasks["mnli"].scored), tasks["mnli"].notes) == (494, ("mnli leaves out 6 rows of dev with no answer",))
    assert [len(tasks[name].labels) for name in ("mnli", "dbpedia", "yahoo")] == [3, 14, 10]
    # The template gives back upstream's prompt, to the letter.
    settings = settings_of("stream=long_seq")
    for name, checksums in Sources().checksums(settings).items():
        upstream = {
            row["id"]: row["input"]
            for row in json.loads((settings.data.cache / "data" / checksums["train"]).read_bytes())
        }
        task = replace(tasks[name], train=tasks[name].train[:20], scored=())
        for item in Encoder(tokenizer, 10**6, 128, None).encode_task(task).train:
            assert tokenizer.decode(item.prompt, clean_up_tokenization_spaces=False) == upstream[item.id]


def test_superni(real_data):
    tasks = load(*WHOLE, "stream=superni", "eval.split=test")
    assert {name for name, task in tasks.items() if task.metric == "exact_match"} == {"task363", "task875", "task1687"}
    assert tasks["task363"].labels == ("NEG", "POS")
    assert [(len(tasks[name].train), len(tasks[name].scored)) for name in ("task1590", "task511")] == [
        (126, 16),
        (994, 100),
    ]
    assert any(len(item.references) > 1 for task in tasks.values() for item in task.scored)


@pytest.mark.parametrize(("stream", "orders"), [("standard_cl", 3), ("long_seq", 3), ("superni", 2), ("demo", 3)])
def test_a_streams_orders_are_distinct_permutations(stream, orders):
    found = settings_of(f"stream={stream}").stream.orders
    assert len(set(found)) == orders
    assert len({frozenset(order) for order in found}) == 1


def test_no_copy_of_a_held_out_input_is_trained_on(real_data):
    keys = "stream=trace", "stream.orders=[[NumGLUE-cm]]", "data.holdout=64", "eval.split=holdout", "eval.limit=null"
    settings = settings_of("train.limit=null", *keys)
    [task] = Sources().load(settings, Sources().checksums(settings))
    assert (len(task.scored), len(task.train), task.scored_in_train) == (64, 436, 0)
