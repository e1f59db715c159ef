"""What the report prints must train the same model or be rejected, and never be misread."""

import contextlib
import functools
import shlex

import pytest
import torch
from judges import RejectedError
from support import models
from support.training import TOLERANCE, error_in, error_with, flags_of

import weightferry
from weightferry import RefusedError
from weightferry.containers.torch_file import TorchFile
from weightferry.storage import locate

convert = functools.partial(weightferry.convert, dtype="float32")

KIMI_YARN = models.YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
# What the stock pretrain_gpt.py cannot build: the recipe, its settings and the feature to accept.
BEYOND_THE_SCRIPT = {
    "Kimi K2's betas": ("deepseek_v3", {"rope_scaling": KIMI_YARN}, "rope_scaling"),
    "no query bottleneck": ("deepseek_v3_direct", {}, "q_lora_rank"),
    "fractional base": ("llama", {"rope_theta": 70.5}, "rope_theta"),
    "fractional scaling": (
        "llama",
        {"rope_scaling": {"rope_type": "linear", "factor": 2.5}},
        "rope_scaling",
    ),
}


def test_a_step_changes_the_model_as_it_does_in_transformers(saved, out, megatron):
    source = models.save(out / "source", "llama_tied", vocab_size=256)  # which needs no padding
    report = convert(source, out / "run", "megatron-torch", tp=2, pp=2)
    found = megatron("train", flags=flags_of(report), ids=models.IDS, ranks=4, steps=2)

    model, ids, losses = models.load(source), torch.tensor([models.IDS]), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss = model(ids, labels=ids).loss
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
    assert losses[1] < losses[0] - 0.5
    assert found["losses"] == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("recipe", ["llama", "deepseek_v3"])
def test_bfloat16_trains_as_printed(recipe, saved, out, megatron):
    flags = flags_of(weightferry.convert(saved(recipe), out, "megatron"))
    assert "--bf16" in flags
    step = megatron("train", flags=flags, ids=models.IDS)
    expected = models.loss(models.with_padding(models.logits(saved(recipe)), 128))
    assert step["losses"] == [pytest.approx(expected, abs=0.05)]


def test_latent_attention_without_yarn_turns_the_fused_rope_off(out, megatron):
    source = models.save(out / "source", "deepseek_v3", rope_scaling=None)
    report = convert(source, out / "run", "megatron")
    assert error_in(megatron, report, source) < TOLERANCE
    with pytest.raises(RejectedError, match="only works with YARN"):
        megatron("validate", flags=flags_of(report).replace("--no-rope-fusion", ""))


def test_a_prediction_layer_trains_as_printed(saved, copy_of, out, megatron):
    source = models.add_prediction_layer(copy_of("glm4_moe"))
    report = convert(source, out, "megatron-torch")
    assert error_in(megatron, report, saved("glm4_moe")) < TOLERANCE


def test_local_layers_keep_a_sliding_window(saved, out, megatron_local):
    report = convert(saved("mistral"), out, "megatron-torch", transformer_impl="local")
    assert "--no-masked-softmax-fusion" in flags_of(report)
    assert error_in(megatron_local, report, saved("mistral")) < TOLERANCE


def test_experts_with_tp_get_sequence_parallelism(saved, out, megatron):
    report = convert(saved("mixtral"), out, "megatron", tp=2)
    assert error_in(megatron, report, saved("mixtral"), ranks=2) < TOLERANCE
    flags = flags_of(report).replace("--sequence-parallel", "")
    with pytest.raises(RejectedError, match="sequence parallelism"):
        megatron("train", flags=flags, ids=models.IDS, ranks=2)


@pytest.mark.parametrize(
    ("recipe", "dtype"), [("deepseek_v3", "fp32"), ("glm4_moe", "fp32"), ("mixtral", None)]
)
def test_the_router_has_the_precision_of_transformers(recipe, dtype, saved, out, megatron):
    report = weightferry.convert(saved(recipe), out / "megatron", "megatron")
    assert megatron("validate", flags=flags_of(report))["moe_router_dtype"] == dtype
    config = (out / "megatron/release/run_config.yaml").read_text()
    assert ("moe_router_dtype: fp32" in config) == bool(dtype)


def test_nemo_routes_deepseek_in_float32(saved, out):
    weightferry.convert(saved("deepseek_v3"), out, "nemo")
    assert "moe_router_dtype: fp32" in (out / "context/model.yaml").read_text()


def test_an_epsilon_that_would_change_the_latent_norms_stops(out, megatron):
    source = models.save(out / "source", "deepseek_v3", rms_norm_eps=1e-2)
    with pytest.raises(RefusedError, match="--accept norm_eps"):
        convert(source, out / "run", "megatron")
    report = convert(source, out / "run", "megatron", accept="norm_eps")
    assert error_in(megatron, report, source) > 0.01  # which is why it stops


def test_the_epsilon_of_the_later_kimi_k2_needs_no_flag(out, megatron):
    source = models.save(out / "source", "deepseek_v3", rms_norm_eps=1e-5)
    assert error_in(megatron, convert(source, out / "run", "megatron"), source) < 1e-4


def _with_small_latents(folder, factor):
    source = models.save(folder, "deepseek_v3", rms_norm_eps=1e-5)
    name = "model.layers.1.self_attn.kv_a_proj_with_mqa.weight"
    models.edit_weights(source, {name: models.weights(source)[name] * factor})
    return source


def test_that_epsilon_stops_where_the_weights_make_it_matter(out, megatron):
    source = _with_small_latents(out / "source", 2**-8)
    for target in ("megatron", "nemo"):
        with pytest.raises(RefusedError, match=r"layers\.1\.kv_down.*--accept norm_eps"):
            convert(source, out / "run", target)
    report = convert(source, out / "run", "megatron", accept="norm_eps")
    assert error_in(megatron, report, source) > 0.01  # which is why it stops

    convert(out / "run", out / "back")  # it returns to what it was
    (out / "run/release/weightferry.json").unlink()  # as training does
    with pytest.raises(RefusedError, match="--accept norm_eps"):
        convert(out / "run", out / "export", base=source)


def test_the_most_that_passes_is_less_than_bfloat16_changes(out, megatron):
    def passes(factor):
        source = _with_small_latents(out / str(factor), factor)
        with contextlib.suppress(RefusedError):
            return source, convert(source, out / f"run{factor}", "megatron")

    source, report = next(filter(None, map(passes, (2**-n for n in range(8, 0, -1)))))
    in_bfloat16 = models.load(source).bfloat16()(torch.tensor([models.IDS])).logits[0].float()
    noise = models.error(in_bfloat16.detach().numpy(), models.logits(source))
    assert error_in(megatron, report, source) < noise / 4


@pytest.mark.parametrize("case", BEYOND_THE_SCRIPT)
def test_bridge_is_named_for_what_the_script_cannot_build(case, out, bridge_engine):
    recipe, settings, feature = BEYOND_THE_SCRIPT[case]
    source = models.save(out / "source", recipe, **settings)
    report = convert(source, out / "run", "megatron")
    found = bridge_engine("logits", call=report.how_to_load, ids=models.IDS)
    assert models.error(found, models.logits(source)) < TOLERANCE

    with pytest.raises(RefusedError, match=f"--accept {feature}"):
        convert(source, out / "ranks", "megatron-torch")
    convert(source, out / "ranks", "megatron-torch", accept=feature, verify=True)


def test_kimi_k2_trains_once_the_parser_has_its_betas_and_not_before(out, megatron):
    source = models.save(out / "source", "deepseek_v3", rope_scaling=KIMI_YARN)
    (note,) = (n for n in convert(source, out / "run", "megatron").notes if "--beta-fast" in n)
    flags = note.partition("Then run: pretrain_gpt.py")[2]
    with pytest.raises(RejectedError, match="SystemExit"):
        megatron("validate", flags=flags)
    added = ["--beta-fast", "--beta-slow"]
    assert error_with(megatron, flags, source, fork_flags=added) < TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "to", "guard"),
    [
        ("llama_3", "megatron", "--output-projection-groups"),
        ("llama_3", "megatron-torch", "--output-projection-groups"),
        ("llama_linear", "megatron", "--yarn-beta-slow"),
        ("glm4_moe", "megatron-torch", "--lion-beta1"),
    ],
)
def test_a_release_that_would_misread_gets_a_flag_that_it_lacks(recipe, to, guard, copy_of, out):
    source = copy_of(recipe)
    if recipe == "glm4_moe":
        models.add_prediction_layer(source)
    report = weightferry.convert(source, out, to)
    assert guard in shlex.split(flags_of(report))
    assert any(guard in note for note in report.notes)


def test_an_ordinary_model_gets_no_such_flag(out):
    source = models.save(out / "source", "llama_3", rope_scaling=models.LLAMA3 | {"factor": 8.0})
    report = weightferry.convert(source, out / "run", "megatron")
    assert flags_of(report).endswith("/release/tokenizer")


def test_the_legacy_model_stops_for_a_rope_base_that_it_would_ignore(saved, out):
    with pytest.raises(RefusedError, match=r"RoPE base is 5,000.*--accept rope_theta"):
        weightferry.convert(saved("llama"), out / "run", "megatron-legacy")
    report = weightferry.convert(
        saved("llama"), out / "run", "megatron-legacy", accept="rope_theta", verify=True
    )
    assert "--rotary-base 5000 " in report.how_to_load


def test_the_legacy_model_has_the_local_names_by_default(out):
    source = models.save(out / "source", "llama", rope_theta=10000.0)
    report = weightferry.convert(source, out / "run", "megatron-legacy")
    assert "--transformer-impl local" in report.how_to_load
    encoder = rank_file(out / "run")["language_model"]["encoder"]
    assert "layers.0.self_attention.query_key_value.weight" in encoder


def test_local_rank_files_have_the_extra_state_of_the_last_norm(saved, out):
    weightferry.convert(saved("llama"), out, "megatron-torch", transformer_impl="local")
    assert "decoder.final_layernorm._extra_state" in rank_file(out)


def rank_file(run):
    return TorchFile.open(locate(run / "release/mp_rank_00/model_optim_rng.pt")).content["model"]
