"""A sharded head is right under the usual clipping, and refuses savers that would lose classes."""

import copy
import math
import os

import pytest
import torch
from ranks import on_ranks, own
from support import assert_all_near, assert_near
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from largemargin import ArcFace, LSoftmax, MarginHead, ShardedMarginHead
from largemargin.distributed import load_checkpoint, save_checkpoint


def clip_beside_one_process(rank):
    for classes, settings in [
        (7, {}),
        (2, {"norm_type": 1}),  # The third rank has no classes.
        (2, {"norm_type": math.inf}),
        (7, {"foreach": True}),
    ]:
        backbone, head = nn.Linear(5, 6), MarginHead(6, classes, ArcFace(scale=8))
        ddp = DistributedDataParallel(copy.deepcopy(backbone))
        sharded = copy.deepcopy(ShardedMarginHead.from_head(head))
        batches = [(torch.randn(6, 5), torch.randint(classes, (6,))) for _ in range(6)]
        norms = []
        for body, top, rows in [(backbone, head, lambda x: x), (ddp, sharded, lambda x: own(x, 2))]:
            parameters = [*body.parameters(), top.weight]
            optimizer = torch.optim.SGD(parameters, 0.5, 0.9, foreach=True)
            scaler = torch.amp.GradScaler("cpu", 8)
            for index, (x, y) in enumerate(batches):
                scaler.scale(top(body(rows(x)), rows(y))).backward()
                if index % 2:
                    scaler.unscale_(optimizer)
                    norms.append(nn.utils.clip_grad_norm_(parameters, 0.1, **settings))
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad(set_to_none=index == 1)
        assert_all_near(norms[3:], norms[:3])
        assert_all_near(
            [*ddp.parameters(), sharded.to_head().weight], [*backbone.parameters(), head.weight]
        )
        assert type(optimizer.state[sharded.weight]["momentum_buffer"]) is torch.Tensor
        if rank == 0:
            sharded.weight.grad.norm()  # One rank may look at its own shard.


def test_pytorchs_clipping_equals_one_process():
    on_ranks(3, clip_beside_one_process)


def share_an_offset(rank):
    weight, x = (torch.randint(-1, 2, (rows, 8)).float() for rows in (30, 6))
    weight[:, 0], labels = 1, torch.randint(30, (6,))
    head = ShardedMarginHead(8, 30, LSoftmax(1), label_smoothing=0.2)
    head.load_state_dict({"weight": weight})

    def results(offset):
        features = own(x.index_fill(1, torch.tensor(0), offset), 3)
        return head(features, own(labels, 3)), head.predict(features, 2).probabilities

    assert_all_near(results(1e7), results(0))


def test_an_offset_that_all_logits_share_changes_nothing():
    on_ranks(2, share_an_offset)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), ShardedMarginHead(16, 10, ArcFace(scale=8))

    def forward(self, inputs, labels):
        return {"loss": self.head(self.body(inputs), labels)}


def assert_trained_alike_and_saved_whole(net, folder):
    copies = [torch.empty_like(net.body.weight) for _ in range(2)]
    torch.distributed.all_gather(copies, net.body.weight.detach())
    assert_near(*copies, 1e-7)
    save_checkpoint(f"{folder}/ours", net)
    load_checkpoint(f"{folder}/ours", loaded := Net())
    assert torch.equal(loaded.head.weight, net.head.weight)


def use_trainers(rank, folder):
    import lightning
    import transformers

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    rows = [{"inputs": torch.randn(8), "labels": index % 10} for index in range(64)]

    def hugging_face(net, **changes):
        quiet = {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, max_steps=4, **quiet, **changes)
        return transformers.Trainer(net, arguments, train_dataset=rows)

    with pytest.raises(ValueError, match=r'save_strategy="no".*save_checkpoint'):
        hugging_face(Net()).train()
    trainer = hugging_face(net := Net(), save_strategy="no", optim="sgd", learning_rate=0.5)
    trainer.train()
    assert_trained_alike_and_saved_whole(net, folder)
    if rank == 0:
        with pytest.raises(ValueError, match=r"one shard.*to_head"):
            trainer.save_model()

    class Module(Net, lightning.LightningModule):
        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    def fit(module, **changes):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        layout = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "default_root_dir": folder}
        trainer = lightning.Trainer(max_steps=4, gradient_clip_val=1, **quiet, **layout, **changes)
        trainer.fit(module, torch.utils.data.DataLoader(rows, 4))
        return trainer

    with pytest.raises(ValueError, match=r"enable_checkpointing=False.*save_checkpoint"):
        fit(Module())
    trainer = fit(module := Module(), enable_checkpointing=False)
    assert_trained_alike_and_saved_whole(module, folder)
    with pytest.raises(ValueError, match=r"one shard.*to_head"):
        trainer.save_checkpoint(f"{folder}/theirs.ckpt")


def test_trainers_clip_rightly_and_are_kept_from_saving_one_shard(tmp_path):
    on_ranks(2, use_trainers, str(tmp_path))
