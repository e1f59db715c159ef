"""A trainer saves a model under its names in memory, which are not always those of its files."""

import pytest
import torch.distributed.checkpoint as dcp
from support import models

import weightferry

ONE_OF_EACH_TYPE = {kind: name for name, (kind, _) in models.ALL_RECIPES.items()}.values()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("recipe", ONE_OF_EACH_TYPE)
def test_the_state_dict_in_memory_gives_the_saved_model(recipe, tmp_path, out):
    model_type, settings = models.ALL_RECIPES[recipe]
    model, step = models.build(model_type, **settings), tmp_path / "run/checkpoint-1"
    model.save_pretrained(tmp_path / "saved")
    state = {"model": model.state_dict()}
    dcp.save(state, checkpoint_id=step / "pytorch_model_fsdp_0", no_dist=True)
    weightferry.convert(step.parent, out, base=tmp_path / "saved")
    weightferry.convert(tmp_path / "saved", tmp_path / "direct")
    models.assert_same_weights(out, tmp_path / "direct")
