"""The stacks that are compared. Each trains on a sample and scores a sample."""

import tempfile
import time
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.sample import Sample
from cl_sweep.data.batches import scoring_batches
from cl_sweep.data.encoding import Example
from cl_sweep.model.build import build_learner
from cl_sweep.model.device import choose_device, choose_precision
from cl_sweep.model.loading import load_backbone, load_tokenizer
from cl_sweep.model.targets import fit_targets
from cl_sweep.store.planned import PlannedRun

USUAL, GROUPED, PADDING_FREE, OURS = "usual", "grouped by length", "padding-free", "cl_sweep"
USUAL_SCORING_BATCH = 8  # Trainer's default


class Contender(Protocol):
    def train(self, sample: Sample) -> float:
        """Returns the seconds of set-up, which a real run would pay once in a thousand steps."""

    def score(self, sample: Sample) -> dict[str, str]: ...

    def set_weights(self, weights: torch.Tensor) -> None: ...


def make_contender(name: str, run: PlannedRun, tuned_scoring_batch: int) -> Contender:
    return Ours(run) if name == OURS else UsualStack(run, name, tuned_scoring_batch)


class Ours:
    def __init__(self, run: PlannedRun) -> None:
        assert run.model_folder is not None
        self.settings = run.settings.train
        self.learner = build_learner(run.settings, load_tokenizer(run.model_folder), run.model_folder)

    def set_weights(self, weights: torch.Tensor) -> None:
        self.learner.set_weights(weights)

    def train(self, sample: Sample) -> float:
        optimizer, size = self.learner.new_optimizer(), self.settings.batch_size
        starts = range(0, len(sample.shuffled), size)
        with self.learner.kernels():
            for step, start in enumerate(starts, 1):
                lr = self.settings.lr_at(step, len(starts))
                loss, gradient = self.learner.gradient(sample.shuffled[start : start + size], dropout_seed=step)
                self.learner.update(loss, gradient, optimizer, lr)
        return 0.0

    def score(self, sample: Sample) -> dict[str, str]:
        outputs: dict[str, str] = {}
        for rows in scoring_batches(sample.shuffled, self.learner.score_tokens):
            batch = [sample.shuffled[row] for row in rows]
            with self.learner.kernels():
                outputs.update(zip((example.id for example in batch), self.learner.generate(batch), strict=True))
        return outputs


class _Began(TrainerCallback):
    time = 0.0

    def on_train_begin(self, *arguments: Any, **options: Any) -> None:
        self.time = time.perf_counter()


class UsualStack:
    """transformers' Trainer, PEFT and `generate`."""

    def __init__(self, run: PlannedRun, name: str, tuned_scoring_batch: int) -> None:
        assert run.model_folder is not None
        self.name, self.settings, lora = name, run.settings, run.settings.lora
        self.scoring_batch = USUAL_SCORING_BATCH if name == USUAL else tuned_scoring_batch
        self.device = choose_device(run.settings.compute.device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # as ours does, or each new shape would cost it a plan
        self.precision = choose_precision(run.settings.model.precision, self.device)
        if run.settings.compute.threads:
            torch.set_num_threads(run.settings.compute.threads)
        self.tokenizer = load_tokenizer(run.model_folder)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        is_full = run.settings.adapter == "full"
        self.model = backbone = load_backbone(run.model_folder, "fp32" if is_full else self.precision, self.device)
        self.has_encoder = backbone.config.is_encoder_decoder
        if self.has_encoder and not run.settings.train.backbone_dropout:  # or Trainer would do more work than we do
            for layer in backbone.modules():
                if isinstance(layer, torch.nn.Dropout):
                    layer.p = 0
                elif isinstance(getattr(layer, "dropout", None), float):
                    layer.dropout = 0.0
        if is_full:
            return
        config = LoraConfig(
            task_type="SEQ_2_SEQ_LM" if self.has_encoder else "CAUSAL_LM",
            r=lora.r,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=list(fit_targets(backbone, lora)),
        )
        self.model = get_peft_model(backbone, config)

    def set_weights(self, weights: torch.Tensor) -> None:
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        torch.nn.utils.vector_to_parameters(weights.to(self.device), trainable)

    def train(self, sample: Sample) -> float:
        started, train, began = time.perf_counter(), self.settings.train, _Began()
        self.model.config.use_cache = False  # also what makes transformers keep flattened examples apart
        rows = [
            {"input_ids": [*item.prompt], "labels": [*item.answer]}
            if self.has_encoder
            else {"input_ids": [*item.prompt, *item.answer], "labels": [*[-100] * len(item.prompt), *item.answer]}
            for item in (sample.grouped if self.name == GROUPED else sample.shuffled)
        ]
        collator = DataCollatorWithFlattening() if self.name == PADDING_FREE else DataCollatorForSeq2Seq(self.tokenizer)
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                output_dir=folder,
                per_device_train_batch_size=train.batch_size,
                num_train_epochs=1,
                learning_rate=train.lr,
                warmup_steps=train.warmup_steps,
                max_grad_norm=train.clip,
                weight_decay=train.weight_decay,
                train_sampling_strategy="sequential",  # the sample is already shuffled or grouped
                bf16=self.precision == "bf16",
                use_cpu=self.device.type == "cpu",
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            trainer = Trainer(self.model, arguments, data_collator=collator, train_dataset=rows, callbacks=[began])
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        return began.time - started

    @torch.no_grad()
    def score(self, sample: Sample) -> dict[str, str]:
        self.model.eval()
        examples = sample.shuffled if self.name == USUAL else sample.grouped
        outputs: dict[str, str] = {}
        for start in range(0, len(examples), self.scoring_batch):
            batch = examples[start : start + self.scoring_batch]
            outputs.update(zip((example.id for example in batch), self._generate(batch), strict=True))
        return outputs

    def _generate(self, batch: Sequence[Example]) -> list[str]:
        prompts = {"input_ids": [list(example.prompt) for example in batch]}
        inputs: Any = self.tokenizer.pad(
            prompts, padding_side="right" if self.has_encoder else "left", return_tensors="pt"
        ).to(self.device)
        tokens = self.model.generate(
            **inputs,
            do_sample=False,
            decoder_start_token_id=getattr(self.model.config, "decoder_start_token_id", None),
            use_cache=True,
            max_new_tokens=batch[0].max_new_tokens,
            eos_token_id=self.tokenizer.eos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        texts = self.tokenizer.batch_decode(
            tokens[:, 1 if self.has_encoder else inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        return [text.strip() for text in texts]
