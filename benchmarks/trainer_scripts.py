"""Runs a trainer's own merge script, and flushes: trainer_scripts.py KIND SOURCE OUT.

The seconds that it took after its imports go into the file OUT/seconds.
"""

import importlib.machinery
import importlib.util
import os
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock


def accelerate(source, out):
    from accelerate.utils import merge_fsdp_weights

    return partial(merge_fsdp_weights, f"{source}/pytorch_model_fsdp_0", out)


def zero_to_fp32(source, out):
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as merge

    return partial(merge, source, out, safe_serialization=True)


def verl_merger(source, out):
    """verl's package imports Ray and tensordict, which its merger never uses."""
    import transformers.modeling_utils  # noqa: F401  (it must not find the stand-ins)

    sys.modules["verl"] = importlib.util.module_from_spec(importlib.util.find_spec("verl"))
    for name in ("ray", "tensordict", "tensordict.tensorclass"):
        spec = importlib.machinery.ModuleSpec(name, None)
        sys.modules[name] = MagicMock(__path__=[], __spec__=spec)
    from verl.model_merger import base_model_merger
    from verl.model_merger.fsdp_model_merger import FSDPModelMerger

    base_model_merger.hf_processor = base_model_merger.hf_tokenizer = lambda *_, **__: None
    folders = {"local_dir": source, "hf_model_config_path": f"{source}/huggingface"}
    config = base_model_merger.ModelMergerConfig("merge", "fsdp", target_dir=out, **folders)
    return FSDPModelMerger(config).merge_and_save


if __name__ == "__main__":
    kind, source, out = sys.argv[1:]
    merge = {"dcp": accelerate, "deepspeed": zero_to_fp32, "verl": verl_merger}[kind](source, out)
    started = time.perf_counter()
    merge()
    os.sync()
    Path(out, "seconds").write_text(str(time.perf_counter() - started))
