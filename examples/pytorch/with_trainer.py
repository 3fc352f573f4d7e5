"""Trains a tiny GPT-2 with Hugging Face's Trainer over weft.

torchrun --nproc-per-node 2 with_trainer.py
"""

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

# Make the group before TrainingArguments, and leave its ddp_backend unset.
dist.init_process_group("weft")
arguments = TrainingArguments(
    use_cpu=not torch.cuda.is_available(),
    num_train_epochs=1,
    learning_rate=0.01,
    save_strategy="no",
    disable_tqdm=True,
)

torch.manual_seed(0)
counting = (torch.randint(32, (128, 1)) + torch.arange(16)) % 32
data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
config = GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
Trainer(model, arguments, train_dataset=data).train()

print(f"{dist.get_backend()}: weights {model.lm_head.weight[0].tolist()}")
dist.destroy_process_group()
