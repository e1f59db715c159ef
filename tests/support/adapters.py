"""Adapters that the peft library writes, and the logits that it computes with them."""

import json
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import models


def _base(folder):
    vision = "vision_config" in models.config(folder)
    cls = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    return cls.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


@torch.no_grad()
def _logits(model):
    return model.eval()(input_ids=torch.tensor([models.IDS])).logits[0].numpy()


@torch.no_grad()
def train(base, folder, *, vocab_size=None, **settings):
    """Random values stand in for training. Returns the logits with the adapter on, unmerged."""
    torch.manual_seed(0)  # peft draws A from the global generator
    model = _base(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(**settings))
        random = torch.Generator().manual_seed(0)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter += torch.randn(parameter.shape, generator=random) * 0.1
        model.save_pretrained(folder)
    return _logits(model)


def logits(base, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*missing adapter keys")
        return _logits(peft.PeftModel.from_pretrained(_base(base), folder))


def tensors(folder):
    return load_file(folder / "adapter_model.safetensors")


def edit_tensors(folder, changes):
    """None removes a tensor."""
    kept = {name: t.clone() for name, t in (tensors(folder) | changes).items() if t is not None}
    save_file(kept, folder / "adapter_model.safetensors")


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
