import json
import resource
import subprocess
import sys

import pytest
from support import command, models, plans

import weightferry

# A child starts with its parent's peak, so a small process stands between.
_PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "weightferry", *sys.argv[1:]], check=True, stdout=2)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak >> (10 if sys.platform == "linux" else 20))
"""


def test_the_ceiling_holds_for_a_larger_tensor_with_a_cast_and_many_threads(tmp_path, out):
    sizes = {"hidden_size": 512, "intermediate_size": 16384, "vocab_size": 200_000}
    source = plans.save_llama(tmp_path / "model", sparse=True, **sizes)
    options = "--to=megatron-torch --tp=8 --dtype=float16 --threads=64 --max-memory=192MiB"
    peak = subprocess.check_output(
        [sys.executable, "-c", _PEAK, "convert", source, out, *options.split()]
    )
    assert 40 < int(peak) < 192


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
