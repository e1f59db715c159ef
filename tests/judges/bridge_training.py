"""Megatron-Bridge's own `pretrain` trains, saves and resumes, by the call that a report prints."""

from judges import serving  # isort: skip
from judges import bridge_engine, on_cpu  # isort: skip  # noqa: F401 (it patches Megatron)

import functools
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.bridge.data.base import DatasetProvider
from megatron.bridge.training import gpt_step, initialize, pretrain, setup, vlm_step  # noqa: F401
from megatron.bridge.training import train as training_loop
from megatron.bridge.training.callbacks import CallbackManager
from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs
from megatron.core import optimizer, utils
from megatron.core.optimizer import distrib_optimizer
from safetensors.torch import load_file

from judges.adam_stand_in import FusedAdam

optimizer.Adam = distrib_optimizer.Adam = FusedAdam
_WITH_TORCH = {
    "multi_tensor_applier": utils.local_multi_tensor_applier,
    "l2_norm_impl": utils.local_multi_tensor_l2_norm,
    "multi_tensor_l2norm": utils.local_multi_tensor_l2_norm,
    "multi_tensor_scale_impl": utils.local_multi_tensor_scale,
    "multi_tensor_scale_tensor_impl": None,
}
for _name, _module in list(sys.modules.items()):
    if _name.startswith("megatron."):
        vars(_module).update({k: v for k, v in _WITH_TORCH.items() if k in vars(_module)})
torch.Tensor.type = on_cpu.type_as_on_gpu
torch.full = on_cpu._on_cpu(torch.full)
torch.cuda.default_stream = torch.cuda.current_stream
torch.cuda.device_count = lambda: 1  # or Megatron would make no process groups
setup.initialize_megatron = functools.partial(setup.initialize_megatron, allow_no_cuda=True)
setup.set_jit_fusion_options = initialize.compile_helpers = lambda *args: None
# ModelOpt is only a placeholder here, and has nothing to adjust without a teacher.
training_loop.get_tensor_shapes_adjust_fn_for_distillation = lambda *args, **kwargs: None


@dataclass(kw_only=True)
class _Texts(DatasetProvider):
    """Each sample is random text that depends only on its number, after the image if any."""

    seq_length: int
    image: str | None
    skip_getting_attention_mask_from_dataset: bool = True

    def build_datasets(self, context):
        return _Samples(self, context.train_samples), None, None


class _Samples(torch.utils.data.Dataset):
    def __init__(self, config, count):
        self._length, self._count = config.seq_length, count
        self._image = load_file(config.image) if config.image else {}

    def __len__(self):
        return self._count

    def __getitem__(self, number):
        random = torch.Generator().manual_seed(number)
        text = torch.randint(10, 50, (self._length + 1,), generator=random)
        start = self._image.get("input_ids", text[None, :0])[0]
        text[: len(start)] = start
        return {
            "tokens": text[:-1],
            "labels": text[1:],
            "loss_mask": torch.ones(self._length),
            "position_ids": torch.arange(self._length),
        }

    def collate_fn(self, samples):
        batch = torch.utils.data.default_collate(samples)
        pixels = {k: v for k, v in self._image.items() if k in ("pixel_values", "image_grid_thw")}
        return batch | ({"visual_inputs": GenericVisualInputs(**pixels)} if pixels else {})


def train(call, last_step, settings="", image=None):
    """Runs `call` up to `last_step`. `settings` are statements that change its `config`."""
    found = {"losses": [], "rates": []}

    def begin(run):
        progress = run.state.train_state
        found.update(start=progress.step, samples=progress.consumed_train_samples)

    def before_step(run):
        found["rates"].append(sorted({group["lr"] for group in run.optimizer.param_groups}))

    def after_step(run):
        loss = [float(run.loss_dict["lm loss"]) if run.loss_dict else None]
        dist.broadcast_object_list(loss, dist.get_world_size() - 1)  # from the last stage
        found["losses"] += loss

    def observed(config, forward_step, callbacks=None, real=pretrain.pretrain):
        exec(settings, {"config": config})
        config.model.use_cpu_initialization = True
        config.dist.distributed_backend = "gloo"
        config.train.exit_interval = last_step
        config.validation.eval_iters = 0
        callbacks = callbacks or CallbackManager()
        callbacks.register("on_train_start", begin)
        callbacks.register("on_train_step_start", before_step)
        callbacks.register("on_train_step_end", after_step)
        real(config, forward_step, callbacks)

    pretrain.pretrain = observed
    data = _Texts(seq_length=32, image=image, dataloader_type="single", num_workers=0)
    try:
        exec(call, {"data": data})
    except SystemExit as stop:  # which is how Bridge leaves at `exit_interval`
        if stop.code:
            raise
    return found


if __name__ == "__main__":
    serving.serve(train)
