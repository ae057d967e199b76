"""Hugging Face's `Trainer`, which evaluates and saves as it goes."""

import torch
import transformers

sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
config = transformers.LlamaConfig(**sizes, num_attention_heads=2, use_cache=False)
rows = [{"input_ids": row, "labels": row} for row in torch.arange(512).view(64, 8) * 7 % 64]
args = transformers.TrainingArguments(
    "run",
    max_steps=26,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=13,
    use_cpu=True,
    disable_tqdm=True,
)
model = transformers.LlamaForCausalLM(config)
transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:8]).train()
