"""Writes a run of Megatron without training: run_files.py MODEL LAYERS FOLDER.

It is in Megatron's default form, dp_reshardable, whose flat buffers are those of two tensor ranks.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import synthetic
from benchmarks.models import MODELS
from weightferry import engine
from weightferry.containers.dcp import Piece
from weightferry.containers.pickling import Global, Instance
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron import resuming, tensors
from weightferry.dialects.megatron.dialect import Megatron
from weightferry.dialects.megatron.parallel import Layout
from weightferry.findings import Findings
from weightferry.formats.hf.format import HUGGING_FACE
from weightferry.formats.megatron import dist_writer, engine_names, iterations
from weightferry.formats.megatron.optimizer import order
from weightferry.model.training import TrainingSettings
from weightferry.plan import OutputFile, Plan
from weightferry.storage import locate
from weightferry.storage.folder import FolderTarget
from weightferry.tensors import DType
from weightferry.tensors.arithmetic import cast

TP = 2
SETTINGS = TrainingSettings(
    step=9, iteration=9, batch_size=8, lr=1e-4, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1
)


def flat_buffers(state, shards_by_name):
    """A chunk for each parameter, in the reverse of their order. The moments copy the masters."""
    stored = replace(state, stored_names=engine_names.to_engine(state.tensors))
    names = [name for each in order.registered(stored, order.EVERY_CHOICE[0])[0] for name in each]
    for rank in range(TP):
        shards = [shards_by_name[name][rank].tensor.flatten() for name in reversed(names)]
        bucket = f"optimizer.distributed.dp_group_idx_{rank}.gbuf_idx_0.dtype_param_torch:bfloat16"
        length, start = sum(shard.size for shard in shards), 0
        for shard in shards:
            for kind in ("param", "exp_avg", "exp_avg_sq"):
                key = f"{bucket}.bucket_idx_0.{kind}"
                yield Piece(key, (length,), (start,), cast(shard, DType.float32))
            start += shard.size


def write(model_name, layers, folder):
    start, tokens = folder.with_name("start"), 4096 * round(layers * 4 / 7)  # which need no padding
    synthetic.write(MODELS[model_name] | {"num_hidden_layers": layers, "vocab_size": tokens}, start)
    source = HUGGING_FACE.read(locate(start), ReadOptions(), Findings())
    model = source.dialect.read(source.state, ReadOptions(), Findings())
    layout = Layout(tp=TP, etp=TP)
    state = Megatron(layout=layout).write(model, Findings())
    args = state.configs["args"].values | resuming.saved_arguments(SETTINGS)
    common = resuming.common_state(SETTINGS, experts_apart=False) | {
        "args": Instance(Global("argparse", "Namespace"), args),
        "checkpoint_version": 3.1,
        "content_metadata": {"distrib_optim_sharding_type": "dp_reshardable"},
    }
    more = flat_buffers(state, tensors.write_shards(model, layout, engine=True))
    files = dist_writer.lay_out(state, "iter_0000009/", common, most_file_bytes=2**32, more=more)
    plan = Plan([*files, OutputFile(iterations.TRACKER, b"9")])
    engine.execute(
        plan, FolderTarget(folder, overwrite=True, sources=()), engine.Budget(4, 1 << 27)
    )
    shutil.rmtree(start)


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
