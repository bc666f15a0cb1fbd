"""The head in a Lightning module, with mixed precision and resuming. Needs ``lightning``.

python examples/lightning_module.py FOLDER [EPOCHS]
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from largemargin import ArcFace, MarginHead


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))
        self.head = MarginHead(32, 10, ArcFace(scale=16, warmup_steps=50))

    def training_step(self, batch):
        images, labels = batch
        return self.head(self.backbone(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        best = self.head.predict(self.backbone(images)).classes[:, 0]
        self.log("accuracy", (best == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(folder, epochs=10):
    lightning.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    train, validation = random_split(digits, [0.8, 0.2])
    trainer = lightning.Trainer(
        max_epochs=int(epochs),
        precision="bf16-mixed",
        callbacks=ModelCheckpoint(folder, save_last=True),
        logger=False,
    )
    model = Classifier()
    loaders = DataLoader(train, 64, shuffle=True), DataLoader(validation, 256)
    trainer.fit(model, *loaders, ckpt_path="last")  # The head's step count is in the checkpoint.
    print(f"accuracy {trainer.callback_metrics['accuracy']:.3f} after {model.head.step} steps")


if __name__ == "__main__":
    main(*sys.argv[1:])
