"""Settings and tensors that the releases of these families have, and that their samples lack."""

import json
import re
import shutil

import numpy as np
import pytest
from support import family_samples, slime_runs
from support.arrays import stored

import weightferry
from weightferry import RefusedError
from weightferry.dialects.hf import config
from weightferry.dialects.megatron.settings import arguments
from weightferry.model import Model
from weightferry.model.blocks.latent_attention import shares_index, sharing_period
from weightferry.model.rope import YarnScaling

SAMPLES = family_samples.by_name()


def config_of(sample):
    return json.loads((SAMPLES[sample] / "expected_hf/config.json").read_text())


def copy_with(sample, folder, **changes):
    shutil.copytree(SAMPLES[sample] / "expected_hf", folder)
    (folder / "config.json").write_text(json.dumps(config_of(sample) | changes))
    return folder


def stored_in(folder):
    """The type, shape and bytes of each tensor."""
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: (entry["dtype"], entry["shape"], data[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(data[8:start]).items()
        if "shape" in entry
    }


def store(folder, tensors):
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_ernies_prediction_layer_is_kept_or_stops_the_run(tmp_path, out):
    source = copy_with("ernie4_5_moe", tmp_path / "source", num_nextn_predict_layers=1)
    tensors = stored_in(source)
    dense = {name: tensor for name, tensor in tensors.items() if ".layers.0." in name}
    tensors |= {name.replace("layers", "mtp_block"): tensor for name, tensor in dense.items()}
    norm = dtype, (width,), gains = tensors["model.norm.weight"]
    tensors |= {f"model.mtp_{each}_norm.0.weight": norm for each in ("emb", "hidden")}
    tensors["model.mtp_linear_proj.0.weight"] = dtype, [width, 2 * width], gains * 2 * width
    store(source, tensors)

    weightferry.convert(source, out)
    assert stored_in(out) == tensors
    assert "_weightferry" not in (out / "config.json").read_text()
    with pytest.raises(RefusedError, match="--accept dense_prediction_layer"):
        weightferry.convert(source, tmp_path / "run", "megatron")
    weightferry.convert(source, tmp_path / "run", "megatron", accept=["dense_prediction_layer"])
    weightferry.convert(tmp_path / "run", tmp_path / "back")
    assert stored_in(tmp_path / "back") == stored_in(SAMPLES["ernie4_5_moe"] / "expected_hf")


def test_gpt_oss_has_yarn_unless_its_config_says_otherwise():
    family, default = config.read(config_of("gpt_oss") | {"rope_scaling": None}, "here")
    assert default.rope_scaling == YarnScaling(32.0, 4096, truncate=False)
    written = config.write(
        Model(default.replace(rope_scaling=None), {}, hf_config={"dtype": "float32"}), family
    )
    assert written["rope_scaling"] == {"rope_type": "default"}


@pytest.mark.parametrize(("period", "offset"), [(2, 1), (4, 3), (3, 7), (30, 2)])
def test_the_period_of_shared_indexers_is_found_again(period, offset):
    shared = tuple(layer for layer in range(20) if shares_index(layer, period, offset))
    found = sharing_period(shared)
    assert tuple(layer for layer in range(20) if shares_index(layer, *found)) == shared


def test_indexers_that_megatron_cannot_share_so_stop_the_run(tmp_path, out):
    source = copy_with("glm_moe_dsa", tmp_path / "source", indexer_types=["shared", "full", "full"])
    store(source, {n: t for n, t in stored_in(source).items() if "0.self_attn.indexer" not in n})
    with pytest.raises(RefusedError, match="shared_index_layers"):
        weightferry.convert(source, out, "megatron")


@pytest.mark.parametrize("sample", ["glm_moe_dsa", "glm4_moe_lite"])
def test_the_epsilon_of_glms_releases_needs_no_flag(sample, out):
    weightferry.convert(SAMPLES[sample] / "checkpoint", out, set={"norm_eps": 1e-5})
    assert json.loads((out / "config.json").read_text())["rms_norm_eps"] == 1e-5


def test_deepseek_v4s_table_of_experts_is_never_cast(tmp_path):
    source, name = SAMPLES["deepseek_v4"] / "expected_hf", "layers.0.ffn.gate.tid2eid"
    weightferry.convert(source, tmp_path / "run", "megatron", dtype="float16")
    weightferry.convert(tmp_path / "run", tmp_path / "back", dtype="float32")
    assert stored_in(tmp_path / "back")[name] == stored_in(source)[name]


def test_glm_5_is_read_as_slime_saves_it(tmp_path, out):
    tensors, _, sizes = slime_runs._parts("glm_moe_dsa_v06")
    for key in [key for key in tensors if ".indexer." in key]:
        tensor = tensors.pop(key)
        if "weights_proj" not in key:  # slime swaps the halves of each head
            heads = tensor.read().reshape(-1, sizes["index_head_dim"], *tensor.shape[1:])
            swapped = np.roll(heads, sizes["index_head_dim"] // 2, axis=1)
            tensor = stored(swapped.reshape(tensor.shape), tensor.dtype)
        tensors[re.sub(r"core_attention\.indexer\.(linear_)?", "", key)] = tensor
    args = arguments.TABLE.write(config.read(sizes, "here")[1].replace(indexed_attention=False))
    args |= {"hf_checkpoint": "base", "mtp_num_layers": None, "vocab_size": sizes["vocab_size"]}
    args["spec"] = ["slime_plugins.models.glm5.glm5", "get_glm5_spec"]

    weightferry.convert(slime_runs._save(tensors, args, tmp_path / "run"), out)
    assert stored_in(out) == stored_in(SAMPLES["glm_moe_dsa_v06"] / "expected_hf")
    assert json.loads((out / "config.json").read_text())["model_type"] == "glm_moe_dsa"


def glm5_next_with_prediction_layer(folder):
    text = config_of("glm5_next")["text_config"] | {"num_nextn_predict_layers": 1}
    source = copy_with("glm5_next", folder, text_config=text)
    tensors, layer = stored_in(source), "model.language_model.layers.2."
    last = {n: t for n, t in tensors.items() if ".layers.1." in n and ".hc_" not in n}
    tensors |= {name.replace(".layers.1.", ".layers.2."): t for name, t in last.items()}
    norm = dtype, (width,), gains = tensors["model.language_model.norm.weight"]
    tensors |= {f"{layer}{each}norm.weight": norm for each in ("e", "h", "shared_head.")}
    tensors[f"{layer}eh_proj.weight"] = dtype, [width, 2 * width], gains * 2 * width
    store(source, tensors)
    return source


def test_the_prediction_layer_of_glm5_next_goes_both_ways(tmp_path, out):
    source = glm5_next_with_prediction_layer(tmp_path / "source")
    weightferry.convert(source, out)
    assert stored_in(out) == stored_in(source)
    weightferry.convert(source, tmp_path / "run", "megatron")
    (tmp_path / "run/release/weightferry.json").unlink()
    report = weightferry.convert(tmp_path / "run", tmp_path / "back")
    assert stored_in(tmp_path / "back") == stored_in(source)
    assert "hyper-connections" in "".join(report.notes)
    found = weightferry.diff(source, tmp_path / "run")
    assert (found.settings, found.weights) == ([], [])
