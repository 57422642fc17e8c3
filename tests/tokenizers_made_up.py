"""Small tokenizers of each common kind, with merges that can span the end of a prompt."""

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXT = ["Do it.\nIs it so?\n\nAnswer: yes. Answer:yes user\nassistant\n\n(a) 42 Why? [INST] [/INST] bad good"] * 9
SPECIALS = ["<s>", "</s>", "<|turn|>", "<|done|>", "<|text|>"]
QWENS_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = ("gpt2", "qwen", "sentencepiece", "legacy sentencepiece", "stripping")


def tokenizer_of(kind):
    rules = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if kind in ("gpt2", "qwen"):
        words = [pre_tokenizers.Split(Regex(QWENS_WORDS), "isolated")] if kind == "qwen" else []
        rules.pre_tokenizer = pre_tokenizers.Sequence(
            [*words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")]
        )
        rules.decoder, rules.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=kind == "gpt2")
    else:
        alphabet = ["\n", *map(chr, range(33, 127))]
        # Each line apart, as SentencePiece never merges across a line break.
        lines = pre_tokenizers.Split("\n", "isolated")
        if kind == "sentencepiece":
            rules.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(prepend_scheme="first"), lines])
        else:
            rules.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            rules.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(prepend_scheme="never"), lines])
        rules.decoder = decoders.Metaspace(prepend_scheme="first")
        rules.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    specials = [AddedToken(text, special=True, normalized=False, rstrip=kind == "stripping") for text in SPECIALS]
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    rules.train_from_iterator(TEXT, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=rules, bos_token="<s>", eos_token="</s>")
