"""Lightning, with histograms, pictures and a scheduled learning rate. `make demo` runs this."""

import digits
import lightning as L
import torch
import torch.nn.functional as F

import unilog


class Classifier(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = digits.network()

    def step(self, batch, prefix):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log_dict({f"{prefix}_loss": loss, f"{prefix}_accuracy": digits.accuracy(logits, batch[1])})
        return loss

    def training_step(self, batch):
        return self.step(batch, "train")

    def validation_step(self, batch):
        self.step(batch, "val")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


if __name__ == "__main__":
    args, loaders = digits.arguments("lightning"), digits.loaders()
    trainer = L.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    run = unilog.attach(
        trainer,
        backends=args.backends,
        project="digits",
        name=args.name,
        watch={"every": 40},
        traces={"batch": (lambda step: digits.picture(step.batch[0]), 40)},
    )
    trainer.fit(Classifier(args.lr), *loaders)
