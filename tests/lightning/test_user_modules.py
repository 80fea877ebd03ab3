"""The optimizers and schedulers inside a user's own LightningModule."""

import copy

import optimizer_loop
import pytest
import reference
import torch
from lightning.pytorch import LightningModule

import tdtorch

ROWS = reference.create_random_rows(0, 6, 3, 3)


class Learner(LightningModule):
    def __init__(self, name, critic, automatic):
        super().__init__()
        self.name, self.critic, self.automatic_optimization = name, critic, automatic

    def configure_optimizers(self):
        optimizer = optimizer_loop.build_optimizer(self.name, self.critic, base=torch.optim.Adam)
        scheduler = tdtorch.RegularizedExponentialLR(optimizer, 6)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        return range(6)

    def training_step(self, *_):
        optimizer, row = self.optimizers(), optimizer_loop.to_tensors(ROWS[self.global_step])
        loss = optimizer_loop.compute_loss(self.name, optimizer, self.critic, row)
        if self.automatic_optimization:
            return loss
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.lr_schedulers().step()
        return None


@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize("name", reference.ALL)
def test_both_optimization_modes_match_a_plain_loop_across_a_checkpoint(name, automatic, fit):
    critic = optimizer_loop.build_critic(name)
    fit(Learner(name, copy.deepcopy(critic), automatic), max_steps=3).save_checkpoint("half.ckpt")
    resumed = Learner(name, optimizer_loop.build_critic(name), automatic)
    fit(resumed, "half.ckpt", max_steps=6, max_epochs=-1)
    optimizer = optimizer_loop.build_optimizer(name, critic, base=torch.optim.Adam)
    optimizer_loop.train_on_rows(
        name, optimizer, critic, ROWS, tdtorch.RegularizedExponentialLR(optimizer, 6)
    )
    assert torch.equal(
        optimizer_loop.flatten_params(resumed.parameters()),
        optimizer_loop.flatten_params(critic.parameters()),
    )
