import json
import re
import resource
import subprocess
import sys

import pytest
from support import command, models, plans

import weightferry

# A child starts with its parent's peak, so a small process stands between.
_PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "weightferry", *sys.argv[1:]], stdout=2)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak >> (10 if sys.platform == "linux" else 20))
"""


def measure(*arguments):
    """The command's peak in MiB, and all that it printed."""
    arguments = [sys.executable, "-c", _PEAK, *arguments]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    return int(result.stdout), result.stderr


def test_the_ceiling_holds_for_a_larger_tensor_with_a_cast_and_many_threads(tmp_path, out):
    sizes = {"hidden_size": 512, "intermediate_size": 16384, "vocab_size": 200_000}
    source = plans.save_llama(tmp_path / "model", sparse=True, **sizes)
    options = "--to=megatron-torch --tp=8 --dtype=float16 --threads=64 --max-memory=192MiB"
    peak, said = measure("convert", source, out, *options.split())
    assert "Wrote" in said
    assert 40 < peak < 192


@pytest.mark.parametrize("ceiling", ["1MiB", "192MiB"])
def test_the_figure_that_a_refusal_asks_for_is_enough(llama, out, ceiling):
    # Empty lists take much memory for a moment, and none once the plan is made.
    lists = "[]," * 2_400_000
    weights = dict.fromkeys(models.weights(llama), "shard.safetensors")
    (llama / "model.safetensors").rename(llama / "shard.safetensors")
    index = f'{{"metadata": [{lists}0], "weight_map": {json.dumps(weights)}}}'
    (llama / "model.safetensors.index.json").write_text(index)
    _, refusal = measure("convert", llama, out, "--max-memory", ceiling)
    asked = int(re.search(r"must be (?:at least )?(\d+)MiB", refusal)[1])
    peak, said = measure("convert", llama, out, f"--max-memory={asked}MiB")
    assert "Wrote" in said
    assert 192 < peak <= asked


_CALL = b"ca\nb\nq\x00(" + b"N" * 64 + b"tq\x01"


@pytest.mark.parametrize(
    ("start", "piece"),
    [(b"", b"\x8f"), (b"", b"}"), (b"", b"]"), (b"", b"(\x91"), (_CALL, b"h\x00h\x01R")],
    ids=["sets", "dictionaries", "lists", "frozen sets", "calls"],
)
def test_a_small_pickle_cannot_take_much_memory(tmp_path, out, start, piece):
    (step := tmp_path / "iter_0000001").mkdir()
    (step / ".metadata").write_bytes(b"\x80\x04" + start + piece * (5_000_000 // len(piece)) + b".")
    peak, said = measure("convert", step, out, "--max-memory=192MiB")
    assert "20 times its size" in said
    assert peak < 128


def test_a_ceiling_that_cannot_be_kept_is_refused(llama, out):
    with pytest.raises(weightferry.UsageError, match="at least 192MiB"):
        weightferry.convert(llama, out, max_memory="100MiB")
    with pytest.raises(weightferry.UsageError, match=r"must be \d+MiB or more"):
        weightferry.engine.Budget.divide(192 << 20, None, 4 << 20, held=150 << 20)


def test_a_thousand_shards_need_few_open_files(tmp_path, out):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "num_hidden_layers": 112}
    source, shards = plans.save_llama(tmp_path / "model", **sizes), tmp_path / "shards"
    written = command.run(
        "convert", source, shards, "--max-shard-size=1", "--json", preexec_fn=limit
    )
    assert len(json.loads(written.stdout)["files"]) > 1000
    command.run("convert", shards, out, "--threads=32", preexec_fn=limit)
    models.assert_same_weights(source, out)
