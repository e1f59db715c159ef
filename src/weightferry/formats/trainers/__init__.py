"""What trainers save of a transformers model: Hugging Face's names, divided among ranks."""

from weightferry.formats import keys, runs
from weightferry.formats.entry import Entry
from weightferry.formats.folders import folder_of, is_not_model_folder
from weightferry.storage import Location

FSDP_WEIGHTS = "pytorch_model_fsdp_0"  # the folder in a step of Trainer or accelerate

_MEGATRON_FILES = ("metadata.json", "common.pt", "run_config.yaml")
_MEGATRON_KEYS = ("embedding.word_embeddings.", "self_attention.linear_", "common_state")


def _is_dcp(location: Location) -> bool:
    folder = folder_of(location)
    if any((folder / name).is_file() for name in _MEGATRON_FILES):
        return False
    return is_not_model_folder(location) and not keys.mention(
        folder / keys.DCP_INDEX, *_MEGATRON_KEYS
    )


def _is_deepspeed(location: Location) -> bool:
    """Trainer's step has the whole model, and the master weights in a folder beside that."""
    names = folder_of(location).names()
    if any(name.endswith("_states.pt") for name in names):
        return is_not_model_folder(location)
    step = runs.deepspeed_step(location) if location.is_dir() else None
    is_trainers = runs.is_step(location) or "trainer_state.json" in names
    return step is not None and is_trainers and "adapter_config.json" not in names


FSDP = Entry(
    "fsdp",
    "The sharded checkpoint of Trainer and accelerate, which loads on any number of ranks.",
    "trainers.fsdp:FSDP",
    (FSDP_WEIGHTS,),
    confirms=is_not_model_folder,
)
SOURCES = (
    Entry(
        "dcp",
        "torch.distributed.checkpoint, as NeMo Automodel and VeOmni save it.",
        "trainers.dcp:DCP",
        (keys.DCP_INDEX,),
        confirms=_is_dcp,
    ),
    Entry(
        "dcp-safetensors",
        "The same as safetensors, with a slice of each tensor in each rank's file.",
        "trainers.sliced_safetensors:SLICED_SAFETENSORS",
        ("shard-[0-9]*-model-[0-9]*-of-[0-9]*.safetensors",),
        confirms=is_not_model_folder,
    ),
    Entry(
        "verl",
        "verl's file for each rank, from FSDP1 or FSDP2.",
        "trainers.verl:VERL",
        ("model_world_size_[0-9]*_rank_[0-9]*.pt",),
    ),
    Entry(
        "deepspeed",
        "DeepSpeed ZeRO, stages 1, 2 and 3.",
        "trainers.deepspeed:DEEPSPEED",
        ("*mp_rank_[0-9][0-9]_model_states.pt", "*zero_pp_rank_*_optim_states.pt", "latest"),
        confirms=_is_deepspeed,
    ),
)
