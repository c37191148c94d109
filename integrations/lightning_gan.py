"""A Lightning GAN that was written for TensorBoardLogger. Only the line that makes the logger has changed."""

import digits
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from unilog.frameworks.lightning import UnilogLogger


class GAN(L.LightningModule):
    def __init__(self, lr, noise=16):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(noise, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(), nn.Linear(64, 1))

    def draw(self, count):
        return self.generator(torch.randn(count, self.hparams.noise, device=self.device))

    def update(self, optimizer, name, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log(name, loss)

    def training_step(self, batch):
        for_generator, for_critic = self.optimizers()
        fake = self.draw(len(batch[0]))
        self.update(for_generator, "generator_loss", F.softplus(-self.critic(fake)).mean())
        mistakes = F.softplus(-self.critic(batch[0])) + F.softplus(self.critic(fake.detach()))
        self.update(for_critic, "critic_loss", mistakes.mean())

    def on_train_epoch_end(self):
        column = self.draw(4).reshape(1, 32, 8)
        self.logger.experiment.add_image("generated", column, self.current_epoch)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), self.hparams.lr) for part in (self.generator, self.critic)]


if __name__ == "__main__":
    args = digits.arguments("gan")
    logger = UnilogLogger(args.backends, project="digits", name=args.name)
    trainer = L.Trainer(max_epochs=args.epochs, logger=logger, enable_progress_bar=False)
    trainer.fit(GAN(args.lr), digits.loaders()[0])
