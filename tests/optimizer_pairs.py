"""Each fused optimiser, PyTorch's own, and settings for both."""

import pytest
import torch

from largemargin.optim import FusedAdamW, FusedSGD

SGD = (FusedSGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01})
ADAMW = (FusedAdamW, torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4})
both_rules = pytest.mark.parametrize("pair", [SGD, ADAMW], ids=["sgd", "adamw"])
