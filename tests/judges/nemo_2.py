"""NeMo 2 itself: it loads, runs, imports and exports."""

from judges import serving  # isort: skip
from judges import engine_stand_in, on_cpu  # isort: skip

import atexit
import functools
import importlib.metadata
import json
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import lightning.pytorch  # noqa: F401  (must first see which packages are really there)
import torch

os.environ.update(NEMO_HOME=tempfile.mkdtemp(), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
atexit.register(shutil.rmtree, os.environ["NEMO_HOME"])
OLD = importlib.metadata.version("megatron-core").startswith("0.12.")
engine_stand_in.install("2.2.0" if OLD else "2.7.0")
on_cpu.stand_in_for(
    *("nemo.lightning.one_logger_callback", "wandb", "leptonai", "boto3", "botocore", "modelopt"),
    *("megatron.energon", "torchvision", "qwen_vl_utils", "nvidia_resiliency_ext", "mamba_ssm"),
    *("h5py", "ijson", "matplotlib", "sacrebleu", "jieba", "rouge_score", "opencc", "pangu"),
    "nemo.collections.vlm.hf",
)
on_cpu.patch_megatron()

import modelopt.torch.opt  # noqa: E402

modelopt.torch.opt.ModeloptStateManager = types.SimpleNamespace(is_converted=lambda model: False)

from megatron.core.dist_checkpointing import dict_utils, mapping  # noqa: E402
from megatron.core.dist_checkpointing.strategies import filesystem_async  # noqa: E402
from megatron.core.tensor_parallel import layers  # noqa: E402
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher  # noqa: E402
from nemo.collections import llm, vlm  # noqa: E402
from nemo.collections.llm.gpt.model.llama import apply_rope_scaling  # noqa: E402
from nemo.lightning import io  # noqa: E402
from torch.distributed.checkpoint import FileSystemReader  # noqa: E402


def _unfused(self, *args, init=MoEAlltoAllTokenDispatcher.__init__, **kwargs):
    with mock.patch.object(kwargs["config"], "moe_permute_fusion", False):
        init(self, *args, **kwargs)


MoEAlltoAllTokenDispatcher.__init__ = _unfused
layers._grad_accum_fusion_available = True  # an Apex kernel, for the backward pass only
io.pl._fix_tensors_device = lambda checkpoint: checkpoint  # asserts that CUDA is up
# The writer would spawn its queue manager, which imports this module a second time.
filesystem_async._get_write_results_queue = functools.cache(
    lambda: multiprocessing.get_context("fork").Manager().Queue()
)


def _assert_same_entries(folder, trainer):
    state = trainer.strategy.megatron_parallel.sharded_state_dict()
    mapping.apply_factories(state)
    wanted = {
        entry.key: tuple(entry.global_shape)
        for entry in dict_utils.nested_values(state)
        if isinstance(entry, mapping.ShardedTensor)
    }
    stored = FileSystemReader(folder / "weights").read_metadata().state_dict_metadata
    found = {key: tuple(entry.size) for key, entry in stored.items() if hasattr(entry, "size")}
    assert found == wanted, sorted(set(found.items()) ^ set(wanted.items()))


def _in_float32(model):
    while hasattr(model, "module"):
        model = model.module
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "params_dtype"):
            config.params_dtype = config.pipeline_dtype = config.autocast_dtype = torch.float32
            config.bf16 = config.fp16 = False
            # Kernels that need a GPU, and compute the same.
            config.apply_rope_fusion = config.moe_permute_fusion = False
            config.gradient_accumulation_fusion = False
        if hasattr(module, "gradient_accumulation_fusion"):
            module.gradient_accumulation_fusion = False
    return model.float().eval()


@torch.no_grad()
def run(folder, ids, pixels=None, rope_scaling=None):
    """`rope_scaling` has the arguments with which to apply what Llama 4's class only records."""
    folder = Path(folder)
    context = io.load_context(folder)
    loaded, trainer = io.ModelConnector(folder).nemo_load(folder)
    _assert_same_entries(folder, trainer)
    model = _in_float32(loaded)
    language = getattr(model, "language_model", model)
    if rope_scaling:
        rotary, factor = language.rotary_pos_emb, language.config.rope_scaling_factor
        rotary.inv_freq = apply_rope_scaling(rotary.inv_freq, factor, *rope_scaling)
    logits = language(torch.tensor([ids]), torch.arange(len(ids))[None], None)
    result = {"config": type(context.model.config).__name__, "logits": logits[0].tolist()}
    if pixels:
        features = model.vision_projection(model.vision_model(torch.tensor(pixels)))
        result["image_features"] = features.tolist()
    return result


@torch.no_grad()
def loss(how_to_load, ids, recipe_pads=False):
    """Over all logits, of the model that the report's line gives.

    With `recipe_pads`, NeMo pads the tokenizer's size, as for a config without a `vocab_size`.
    """
    names = {"nemo": sys.modules["nemo"]}
    exec(how_to_load, names)
    if recipe_pads:
        names["model"].config.vocab_size = None
    folder = Path(names["resume"].restore_config.path)
    with mock.patch("nemo.lightning.io.api.load_context", return_value=names["model"]):
        loaded, _ = io.ModelConnector(folder).nemo_load(folder)
    logits = _in_float32(loaded)(torch.tensor([ids]), torch.arange(len(ids))[None], None)[0]
    found = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:]))
    return {"loss": found.item(), "rows": logits.shape[-1]}


def _peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def from_hf(source, destination, model="LlamaModel", config="Llama32Config1B"):
    """By the importer of `model`. A multimodal Llama 4 must have the released tower's size."""
    multimodal = "vision_config" in json.loads((Path(source) / "config.json").read_text())
    # The model only selects the importer.
    model = (
        vlm.Llama4OmniModel(vlm.Llama4ScoutExperts16Config())
        if multimodal
        else getattr(llm, model)(getattr(llm, config)())
    )
    staging = os.path.join(
        os.environ["JUDGE_SCRATCH"], "nemo_tokenizer"
    )  # else a fixed, shared one
    with mock.patch.object(io.ModelConnector.save_hf_tokenizer_assets, "__defaults__", (staging,)):
        llm.import_ckpt(model, f"hf://{source}", output_path=Path(destination))
    return _peak_bytes()


def to_hf(source, destination, twin=None):
    llm.export_ckpt(Path(source), "hf", output_path=Path(destination))
    return _peak_bytes()


def tokenize(folder, texts):
    """By the tokenizer that NeMo builds from the checkpoint, with its start and end ids."""
    tokenizer = io.load_context(Path(folder), subpath="model.tokenizer")
    ids = [tokenizer.text_to_ids(text) for text in texts]
    return {"ids": ids, "size": tokenizer.vocab_size, "ends": [tokenizer.bos_id, tokenizer.eos_id]}


def config_classes():
    """The path of each config class of a language model, presets included."""
    found, pending = set(), [llm.GPTConfig]
    while pending:
        found.add(cls := pending.pop())
        pending += cls.__subclasses__()
    return sorted(f"{cls.__module__}.{cls.__name__}" for cls in found)


if __name__ == "__main__":
    serving.serve(run, loss, from_hf, to_hf, tokenize, config_classes)
