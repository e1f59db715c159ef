"""Tiny random models, built and saved by transformers itself."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from support.recipes import ALL_RECIPES, BRIDGE_RECIPES, MORE_RECIPES, RECIPES  # noqa: F401
from support.sizes import LLAMA3, LLAMA4_VISION, SIZES, YARN  # noqa: F401

IDS = [3, 41, 7, 90, 12, 12, 65, 8, 77, 30, 5, 99, 18, 54, 2, 61]


def accept_for(target, *more):
    """The recipes have a RoPE base that only forks of the legacy model apply."""
    return [*more, *(["rope_theta"] if target == "megatron-legacy" else [])]


def build(model_type, dtype=torch.bfloat16, **settings):
    settings = json.loads(json.dumps(SIZES | settings))  # transformers edits what it is given
    if model_type == "llama4":
        images = {"boi_token_index": 97, "eoi_token_index": 98, "image_token_index": 100}
        config = transformers.Llama4Config(
            text_config=settings, vision_config=dict(LLAMA4_VISION), **images
        )
        model = transformers.Llama4ForConditionalGeneration(config)
    elif "vision_config" in settings:
        text = {key: settings.pop(key) for key in SIZES} | settings.pop("text_config")
        config = transformers.AutoConfig.for_model(model_type, text_config=text, **settings)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return randomised(model, dtype)


def randomised(model, dtype=torch.bfloat16):
    random = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.state_dict().items()):
        if ".ple_embedding." in name and not parameter.is_floating_point():
            continue  # these hash n-grams into the rows of a table
        spread = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.3
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.copy_(torch.randn(parameter.shape, generator=random) * spread + is_gain)
    with warnings.catch_warnings(action="ignore"):  # of a complex buffer, which is not saved
        model.to(dtype)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # float32 in every release
            buffer.data = torch.randn(buffer.shape, generator=random) * 0.1
    return model.eval()


def save(folder, recipe="llama", *, dtype=torch.bfloat16, **settings):
    model_type, base = ALL_RECIPES.get(recipe, (recipe, {}))
    build(model_type, dtype, **base | settings).save_pretrained(folder)
    save_tokenizer(folder)
    return Path(folder)


def save_tokenizer(folder, size=SIZES["vocab_size"], **special):
    words = ["<unk>", "<s>", "</s>", "<pad>", *(f"w{number}" for number in range(4, size))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "<s>", "eos_token": "</s>"} | special
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    # transformers 5 records a class that 4, and so NeMo, does not have.
    file = Path(folder) / "tokenizer_config.json"
    file.write_text(file.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    return Path(folder)


def load(folder):
    """By transformers 5, in float32, using every tensor and missing none."""
    multimodal = "vision_config" in config(folder)
    cls = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    model, info = cls.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    # transformers builds no prediction layers.
    depth = model.config.get_text_config().num_hidden_layers
    prediction = ("mtp.", f"layers.{depth}.")
    info["unexpected_keys"] = [
        name for name in info["unexpected_keys"] if not any(part in name for part in prediction)
    ]
    assert not any(info.values()), info
    return model.eval()


@torch.no_grad()
def logits(folder, ids=IDS):
    return load(folder)(torch.as_tensor(ids).reshape(1, -1)).logits[0].numpy()


@torch.no_grad()
def logits_for(folder, inputs):
    """`inputs` is a safetensors file with the model's arguments, such as a sample's logits file."""
    given = {name: value for name, value in load_file(inputs).items() if name != "logits"}
    return load(folder)(**given, use_cache=False).logits[0].numpy()


def pixels(size=24):
    return torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def image_features(folder):
    model = load(folder)
    tower = model.vision_model(pixels(model.config.vision_config.image_size))
    return model.multi_modal_projector(tower.last_hidden_state).numpy()


def error(found, reference):
    """The largest difference, as a share of the largest logit. Padding columns are left out."""
    found = np.asarray(found)[..., : reference.shape[-1]]
    return np.abs(found - reference).max() / np.abs(reference).max()


def with_padding(logits, rows):
    """The logits that a head has once it is padded with its mean row."""
    mean = logits.mean(axis=-1, keepdims=True)
    return np.concatenate([logits, mean.repeat(rows - logits.shape[-1], axis=-1)], axis=-1)


def loss(logits, ids=IDS):
    return torch.nn.functional.cross_entropy(
        torch.as_tensor(logits)[:-1], torch.tensor(ids[1:])
    ).item()


def weights(folder):
    shards = map(load_file, sorted(Path(folder).glob("*.safetensors")))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def assert_same_weights(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys(), first.keys() ^ second.keys()
    for name, tensor in first.items():
        assert (tensor.dtype, tensor.shape) == (second[name].dtype, second[name].shape), name
        assert torch.equal(tensor.view(torch.uint8), second[name].view(torch.uint8)), name


def config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def settings(folder):
    """As transformers understands them, with every default filled in."""
    loaded = transformers.AutoConfig.from_pretrained(folder).to_dict()
    added = {"_name_or_path", "moe_layer_freq", "scoring_func", "topk_method"}  # for SGLang
    added |= {"hidden_act"} if "hidden_activation" in loaded else set()
    return {key: value for key, value in loaded.items() if key not in added}


def edit_config(folder, *removed, **changes):
    kept = {key: value for key, value in config(folder).items() if key not in removed}
    (Path(folder) / "config.json").write_text(json.dumps(kept | changes))


def edit_weights(folder, changes):
    """None removes a tensor."""
    edited = weights(folder) | changes
    kept = {name: tensor.clone() for name, tensor in edited.items() if tensor is not None}
    save_file(kept, Path(folder) / "model.safetensors", {"format": "pt"})


def add_prediction_layer(folder):
    """As the releases store one. transformers neither builds nor saves it."""
    tensors, depth, width = weights(folder), SIZES["num_hidden_layers"], SIZES["hidden_size"]
    last, new = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
    shapes = {name.removeprefix(last): t for name, t in tensors.items() if name.startswith(last)}
    norm = tensors["model.norm.weight"]
    shapes |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), norm)
    shapes["eh_proj.weight"] = norm.new_empty(width, 2 * width)
    torch.manual_seed(0)
    added = {new + name: torch.randn_like(tensor) for name, tensor in shapes.items()}
    added[new + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    added[new + "shared_head.head.weight"] = tensors["lm_head.weight"]
    edit_weights(folder, added)
    edit_config(folder, "num_mtp_layers", num_nextn_predict_layers=1)
    return folder


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
