"""NeMo 2's own trainer runs a few steps with Adam, and saves a checkpoint."""

from judges import serving  # isort: skip
from judges import nemo_2  # isort: skip  # noqa: F401 (it patches NeMo)
from judges import on_cpu  # isort: skip

from pathlib import Path

import torch
from lightning.pytorch import Callback
from megatron.core import optimizer as optimizers
from megatron.core import utils
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import clip_grads, distrib_optimizer
from nemo import lightning
from nemo.collections import llm
from nemo.lightning import io
from nemo.lightning.pytorch.optim import CosineAnnealingScheduler

# Megatron's own fallbacks for Transformer Engine's kernels.
optimizers.Adam = distrib_optimizer.Adam = torch.optim.AdamW
optimizers.USING_PYTORCH_OPTIMIZER = True
distrib_optimizer.HAVE_APEX_OR_TE = False
clip_grads.multi_tensor_applier = utils.local_multi_tensor_applier
clip_grads.l2_norm_impl = utils.local_multi_tensor_l2_norm
clip_grads.multi_tensor_scale_impl = utils.local_multi_tensor_scale


torch.Tensor.type = on_cpu.type_as_on_gpu
io.track_io(llm.MockDataModule)  # so that it is recorded, as the real data modules are


class _StopAfter(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, *unused):
        trainer.should_stop = trainer.global_step >= self.steps


def train(source, destination, steps):
    """Gives the learning rate after the last step, and the sum of each of Adam's moments."""
    model = io.load_context(Path(source), "model")
    vars(model.config).update({key: False for key in vars(model.config) if key.endswith("_fusion")})
    model.config.use_cpu_initialization = True
    adam = {"lr": 0.01, "adam_beta2": 0.95, "weight_decay": 0.1, "clip_grad": 0.5}
    lightning.MegatronOptimizerModule(
        config=optimizers.OptimizerConfig(**adam, bf16=True, use_distributed_optimizer=True),
        lr_scheduler=CosineAnnealingScheduler(warmup_steps=2, constant_steps=3, min_lr=0.001),
    ).connect(model)
    data = llm.MockDataModule(
        seq_length=8,
        tokenizer=model.tokenizer,
        micro_batch_size=1,
        global_batch_size=2,
        num_workers=0,
        pin_memory=False,
        create_attention_mask=True,
    )
    distributed = DistributedDataParallelConfig(use_distributed_optimizer=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_steps=10,
        strategy=lightning.MegatronStrategy(ddp=distributed, ckpt_async_save=False),
        plugins=lightning.MegatronMixedPrecision(precision="bf16-mixed"),
        callbacks=[_StopAfter(steps)],
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    trainer.save_checkpoint(Path(destination).with_suffix(".ckpt"))
    context = io.TrainerContext.from_trainer(trainer)
    context.io_dump(Path(destination) / "context", yaml_attrs=["model"])

    (inner,) = trainer.optimizers[0].mcore_optimizer.chained_optimizers
    states = inner.optimizer.state.values()
    sums = {k: sum(s[k].double().sum().item() for s in states) for k in ("exp_avg", "exp_avg_sq")}
    return sums | {"lr": inner.param_groups[0]["lr"]}


if __name__ == "__main__":
    serving.serve(train)
