"""Trains with Lightning over weft. Lightning starts the ranks itself.

python with_lightning.py
"""

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        return torch.nn.functional.mse_loss(self.linear(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend="weft"),
    accelerator="cpu",
    devices=2,
    max_epochs=1,
    barebones=True,
)

torch.manual_seed(0)
inputs = torch.randn(256, 8)
model = Regression()
trainer.fit(model, DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8))

print(f"{dist.get_backend()}: weights {model.linear.weight.tolist()}")
