"""A small GPT-2 under Hugging Face's Trainer, with gradient checkpointing and the unfused AdamW."""

from pydoc_data.topics import topics

import transformers
from bench import EPOCHS, fixed

LENGTH = 48

transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=256, n_layer=4, n_head=4)
text = list("".join(topics.values()).encode())
rows = [
    {"input_ids": text[at : at + LENGTH], "labels": text[at : at + LENGTH]}
    for at in range(0, 200_000, LENGTH)
]
arguments = transformers.TrainingArguments(
    "saved",
    use_cpu=True,
    num_train_epochs=EPOCHS,
    per_device_train_batch_size=2,
    gradient_checkpointing=fixed("gradient_checkpointing", True),
    optim=fixed("optim", "adamw_torch"),
    save_strategy="no",
)
transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows).train()
