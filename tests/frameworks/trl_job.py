"""Trains with TRL's SFT and DPO trainers, stock and quantized, and prints the results as JSON."""

import json
import tempfile

import datasets
import tokenizers
import torch.distributed as dist
import transformers
import trl

from fp8comm.integrations.transformers import QuantizedCommCallback
from tests.distributed.integrations import frameworks

WORDS = [f"w{number}" for number in range(63)]


def text(start, stride):
    return "".join(f" {WORDS[(start + stride * at) % len(WORDS)]}" for at in range(6))


def tokenizer():
    vocabulary = {word: number for number, word in enumerate([*WORDS, "</s>"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="</s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")


def train(name, wrap, callbacks):
    class Trainer(getattr(trl, f"{name}Trainer")):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            if wrap == "fsdp":
                frameworks.use_fsdp(self.accelerator)
                self.is_fsdp_enabled = True

    rows = [{"prompt": text(at, 1), "completion": text(at + 6, 1)} for at in range(64)]
    options = {}
    if name == "DPO":
        options["ref_model"] = frameworks.llama()
        for at, row in enumerate(rows):
            row.update(chosen=row.pop("completion"), rejected=text(at, 5))
    frameworks.forget_the_last_run()
    with tempfile.TemporaryDirectory() as folder:
        args = getattr(trl, f"{name}Config")(
            folder,
            max_steps=20,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=5,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
        )
        trainer = Trainer(
            frameworks.llama(),
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer(),
            callbacks=callbacks,
            **options,
        )
        trainer.train()
    return [log for log in trainer.state.log_history if "loss" in log]


if __name__ == "__main__":
    results = {}
    for name in ("SFT", "DPO"):
        for wrap in ("ddp", "fsdp"):
            callback = QuantizedCommCallback(weights="int8_cubic", grads="int8_cubic")
            results[f"{name} {wrap}"] = [train(name, wrap, given) for given in ([], [callback])]
    if dist.get_rank() == 0:
        print("results:", json.dumps(results))
    dist.destroy_process_group()
