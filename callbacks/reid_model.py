"""An ordinary re-identification model, which knows nothing of COVE. callbacks/reid.py trains and evaluates it."""

import timm
import torch
from lightning.pytorch import LightningModule
from pytorch_metric_learning.losses import ArcFaceLoss
from torch import nn
from torchvision import transforms

WIDTH = 128
transform = transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
        self.neck = nn.Sequential(nn.Linear(self.trunk.num_features, WIDTH), nn.BatchNorm1d(WIDTH))

    def forward(self, images):
        return self.neck(self.trunk(images))


class ReID(LightningModule):
    def __init__(self, num_classes):
        super().__init__()
        self.net = Net()
        self.loss = ArcFaceLoss(num_classes, WIDTH, margin=10, scale=16)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return self.loss(self.net(images), labels)

    def validation_step(self, batch, batch_idx):
        images, _ = batch
        self.log("val_norm", self.net(images).norm(dim=1).mean())

    def configure_optimizers(self):
        groups = [{"params": self.net.parameters()}, {"params": self.loss.parameters(), "lr": 1e-1}]
        return torch.optim.AdamW(groups, lr=1e-3)
