"""Trains with Hugging Face's accelerate over weft.

torchrun --nproc-per-node 2 with_accelerate.py
"""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

# accelerate does not know the name "weft", but uses a group that exists.
dist.init_process_group("weft")
accelerator = Accelerator(cpu=not torch.cuda.is_available())

torch.manual_seed(0)
inputs = torch.randn(256, 8)
data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, data = accelerator.prepare(model, optimizer, data)

for x, y in data:
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
    optimizer.step()

print(f"{dist.get_backend()}: weights {accelerator.unwrap_model(model).weight.tolist()}")
accelerator.end_training()
