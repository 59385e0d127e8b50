"""Fine-tunes the first block of distilgpt2 on the text of Python's own help, under Hugging Face's Trainer."""

from pydoc_data.topics import topics

import transformers
from launch import EPOCHS, FIXED, WORLD_SIZE

NAME, LENGTH = "distilbert/distilgpt2", 12

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, n_layer=1)
for part in (model.transformer.wte, model.transformer.h[0].mlp):
    part.requires_grad_(False)
lines = sorted({line.strip() for line in topics["assignment"].splitlines() + topics["types"].splitlines()})
rows = [tokenizer(line, truncation=True, max_length=LENGTH) for line in lines if len(line) > 60]
arguments = transformers.TrainingArguments(
    "saved",
    use_cpu=True,
    ddp_backend="gloo" if WORLD_SIZE > 1 else None,
    ddp_find_unused_parameters=False if FIXED == "unused-parameter-search" else None,
    num_train_epochs=EPOCHS,
    per_device_train_batch_size=1,
    logging_steps=10,
    save_strategy="no",
)
transformers.Trainer(
    model,
    arguments,
    train_dataset=rows[: 20 * WORLD_SIZE],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
).train()
