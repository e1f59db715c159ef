"""Sources whose tensors have Meta's or Megatron's names, and not those of transformers."""

from fnmatch import fnmatchcase

from weightferry.formats import keys, nemo_runs
from weightferry.formats.entry import Entry
from weightferry.formats.folders import folder_of, holds_model, is_not_model_folder
from weightferry.storage import Location

_DEEPSPEED_RANK = "*mp_rank_*_model_states.pt"  # ZeRO 3 puts the data-parallel rank first
_QUERIES = (".attention.wq.", ".attention.wq_a.", ".attention.qkv_linear.")


def _has_metas_names(location: Location) -> bool:
    """The queries tell. The embedding would not, since InternLM2 has that name in transformers."""
    folder = folder_of(location)
    is_megatrons = (folder / "metadata.json").is_file()  # and its index can be very large
    return not is_megatrons and keys.mention(folder / keys.DCP_INDEX, *_QUERIES)


def _has_megatrons_state(location: Location) -> bool:
    """DeepSpeed names its files alike for every trainer, and adds what the trainer gives it."""
    folder = folder_of(location)
    files = [name for name in folder.names() if fnmatchcase(name, _DEEPSPEED_RANK)]
    files = [name for name in files if "expert" not in name]
    signs = ("checkpoint_version", "num_attention_heads")  # the second is among its args
    return bool(files) and all(keys.mention(folder / min(files), sign) for sign in signs)


def _is_verls_actor(location: Location) -> bool:
    """With weights only in the `dist_ckpt/` of this very folder, it is a Megatron checkpoint."""
    if not location.is_dir():
        return False
    if any((location / "model" / name).is_dir() for name in ("dist_ckpt", "huggingface")):
        return True
    exported = location / "huggingface"
    return (location / "dist_ckpt").is_dir() and exported.is_dir() and holds_model(exported)


SOURCES: tuple[Entry, ...] = (
    Entry(
        "mistral",
        "Mistral's consolidated.safetensors, with params.json.",
        "native.consolidated:CONSOLIDATED",
        ("consolidated.safetensors", "consolidated.safetensors.index.json"),
        confirms=is_not_model_folder,
    ),
    Entry(
        "meta",
        "Meta's consolidated.NN.pth, with params.json.",
        "native.consolidated:CONSOLIDATED",
        ("consolidated.[0-9]*.pth", "consolidated.pth"),
        confirms=is_not_model_folder,
    ),
    Entry(
        "torchtitan",
        "torchtitan's step-N folders, of Llama and Qwen3.",
        "native.torchtitan:TORCHTITAN",
        (keys.DCP_INDEX, "*.distcp"),
        confirms=_has_metas_names,
    ),
    Entry(
        "megatron-deepspeed",
        "Megatron-DeepSpeed's global_stepN folders, with or without a pipeline.",
        "megatron.deepspeed:MEGATRON_DEEPSPEED",
        ("*model_states.pt",),
        confirms=_has_megatrons_state,
    ),
    Entry(
        "verl-megatron",
        "An actor that verl trained with Megatron, in either form that it saves.",
        "native.verl_megatron:VERL_MEGATRON",
        ("dist_ckpt", "model"),
        confirms=_is_verls_actor,
    ),
    Entry(
        "nemo-training",
        "The checkpoints that NeMo 1 saves in training.",
        "nemo.training:NEMO_TRAINING",
        nemo_runs.MARKERS,
        confirms=nemo_runs.is_training_checkpoint,
    ),
)
