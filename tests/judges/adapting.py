"""What the two frameworks that write adapters have in common."""

import functools
import inspect
from unittest import mock

import torch

from judges import engine_stand_in


def _also_returning_the_norm(self, x, forward=engine_stand_in.LayerNormLinear.forward, **options):
    """An adapter beside a fused norm asks Transformer Engine for that norm's output."""
    result = forward(self, x, **options)
    if not getattr(self, "return_layernorm_output", False):
        return result
    weights = self.layer_norm_weight, self.layer_norm_bias
    normed = engine_stand_in._norm(x, *weights, self.eps, self.zero_centered_gamma)
    return (*result, normed) if self.return_bias else (result, normed)


engine_stand_in.LayerNormLinear.forward = _also_returning_the_norm


@torch.no_grad()
def randomise_adapters(model):
    """In place of training. B starts as zeros, which any wrong merge would get right."""
    random = torch.Generator().manual_seed(torch.distributed.get_rank())
    for name, parameter in model.named_parameters():
        if ".adapter." in name:
            parameter.copy_(torch.randn(parameter.shape, generator=random) * 0.1)


def skip_prediction_layers(model):
    """They only add to the loss, and need labels."""
    for module in model.modules():
        if hasattr(module, "mtp_process"):
            module.mtp_process, module.config.mtp_num_layers = False, None


@torch.no_grad()
def logits(model, ids):
    skip_prediction_layers(model)
    return model(torch.tensor([ids]), torch.arange(len(ids))[None], None)[0].tolist()


def output_for(model, given):
    """`given` has transformers' arguments, which may include an image."""
    from megatron.core.utils import unwrap_model

    skip_prediction_layers(model)
    taken = inspect.signature(unwrap_model(model).forward).parameters
    # A model that is told the grid of an image works out the positions by itself.
    positions = (
        None if "image_grid_thw" in given else torch.arange(given["input_ids"].shape[1])[None]
    )
    given = {name: value for name, value in given.items() if name in taken}
    found = model(**given, position_ids=positions, attention_mask=None)
    return found[0] if isinstance(found, tuple) else found


def save_with_bridge(model, peft, destination, ids):
    """Has Megatron-Bridge save a random adapter on `model`, and gives the logits with it."""
    from megatron.bridge.training import model_load_save  # NeMo's judges have no Bridge

    model = peft(model)
    peft.set_params_to_save(model)
    randomise_adapters(model[0])
    with_peft = functools.partial(model_load_save.ConfigContainer, peft=peft)
    with mock.patch.object(model_load_save, "ConfigContainer", with_peft):
        model_load_save.save_megatron_model(model, destination)
    shards = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shards, logits(model[0].eval(), ids))
    return torch.cat([torch.tensor(shard) for shard in shards], dim=1).tolist()
