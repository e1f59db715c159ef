"""Runs that built their model from a Hugging Face config, put together without torch."""

import json
import shutil

import weightferry
from support import plans
from weightferry.containers import torch_file
from weightferry.containers.pickling import Global, Instance
from weightferry.plan import OutputFile

SLIME = {"hf_checkpoint": "base", "megatron_to_hf_mode": "bridge", "micro_batch_size": 1}
SWIFT = {"padding_free": True, "task_type": "causal_lm"}


def with_args(model, folder, args):
    """The model's weights in torch_dist, with these `args` and nothing else that describes them."""
    weightferry.convert(model, imported := folder.with_name(f"{folder.name}-import"), "megatron")
    ours = shutil.ignore_patterns("tokenizer", "run_config.yaml", "weightferry.json", "common.pt")
    shutil.copytree(imported / "release", folder, ignore=ours)
    common = {"args": Instance(Global("argparse", "Namespace"), args)} if args else {}
    file = OutputFile("common.pt", torch_file.without_tensors(common))
    plans.execute([file], imported / "common")
    shutil.copy(imported / "common/common.pt", folder)
    return folder


def of_verl(model, folder, fields, *, exported=False):
    """An actor, whose weights are Megatron's or those that verl exported."""
    folder.mkdir(parents=True)
    weights = None if exported else shutil.ignore_patterns("*.safetensors")
    shutil.copytree(model, folder / "huggingface", ignore=weights)
    if exported:
        (folder / "dist_ckpt").mkdir()
    else:
        with_args(model, folder.with_name(f"{folder.name}-weights"), {}).rename(
            folder / "dist_ckpt"
        )
    (folder / "transformer_config.json").write_text(json.dumps(fields))
    return folder
