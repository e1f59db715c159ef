"""The releases of Meta and Mistral for their own code."""

import base64
import io
import json
import re
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import models, native

import weightferry
from weightferry import DamagedError, RefusedError, WeightferryError

LLAMA_2, LLAMA_3, MISTRAL = "meta_llama2", "meta_llama3", "mistral_consolidated"
_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    "mlp.gate_proj": "mlp.w1",
    "mlp.down_proj": "mlp.w2",
    "mlp.up_proj": "mlp.w3",
    "block_sparse_moe": "feed_forward",
    "mlp.": "feed_forward.",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
TEXTS = ["the theatre then", "  naïve 12345\n\nthe end", "thethe 日本"]


def as_released(model, folder, ranks=1, **params):
    """A Hugging Face model in Meta's form. With more ranks than key heads, those repeat."""
    config, shards = models.settings(model), [{} for _ in range(ranks)]
    head, groups = config["head_dim"], config["num_key_value_heads"]
    for name, tensor in models.weights(model).items():
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        if re.search("wq|wk", name):
            tensor = tensor.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        if re.search("wk|wv", name) and ranks > groups:
            tensor = tensor.unflatten(0, (groups, head)).repeat_interleave(ranks // groups, 0)
            tensor = tensor.flatten(0, 1)
        axis = int(bool(re.search("wo|w2", name)))
        parts = tensor.chunk(ranks, axis) if tensor.ndim == 2 else [tensor] * ranks
        for shard, part in zip(shards, parts, strict=True):
            shard[name] = part.clone()
    folder.mkdir()
    for rank, shard in enumerate(shards):
        torch.save(shard, folder / f"consolidated.{rank:02}.pth")
    stated = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": groups,
        "vocab_size": config["vocab_size"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_parameters"]["rope_theta"],
    }
    (folder / "params.json").write_text(json.dumps(stated | params))
    return folder


@pytest.mark.parametrize("name", [LLAMA_2, LLAMA_3, MISTRAL])
def test_a_sample_gives_its_model_with_no_flag(name, out):
    expected = native.sample(name) / "expected_hf"
    weightferry.convert(native.sample(name) / "checkpoint", out)
    models.assert_same_weights(out, expected)
    assert models.config(out)["model_type"] == models.config(expected)["model_type"]
    assert (models.logits(out, [1, 5, 60, 7]) == models.logits(expected, [1, 5, 60, 7])).all()


def test_twelve_ranks_that_share_their_key_heads(tmp_path, out):
    sizes = {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 4}
    model = models.save(tmp_path / "model", "llama", **sizes, intermediate_size=36, vocab_size=108)
    weightferry.convert(as_released(model, tmp_path / "release", 12), out)
    models.assert_same_weights(out, model)


def test_mixtral(saved, tmp_path, out):
    config = models.settings(model := saved("mixtral"))
    moe = {"num_experts": config["num_local_experts"], "num_experts_per_tok": 2}
    sizes = {"hidden_dim": config["intermediate_size"], "head_dim": config["head_dim"]}
    weightferry.convert(as_released(model, tmp_path / "release", moe=moe, **sizes), out)
    assert models.config(out)["model_type"] == "mixtral"
    models.assert_same_weights(out, model)


def test_a_list_of_windows_repeats_over_the_layers(tmp_path):
    found = weightferry.open(native.copy(MISTRAL, tmp_path / "m", sliding_window=[None, 8]))
    assert (found.architecture.sliding_window, found.architecture.full_attention_layers) == (
        8,
        (0,),
    )


@pytest.mark.parametrize("name", [LLAMA_2, LLAMA_3])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_rank_is_named_though_nothing_records_their_number(name, rank, tmp_path, out):
    folder = native.copy(name, tmp_path / "release")
    (folder / f"consolidated.0{rank}.pth").unlink()
    with pytest.raises(DamagedError, match=rf"missing: consolidated\.0{rank}\.pth"):
        weightferry.convert(folder, out)


@pytest.mark.parametrize("name", [LLAMA_3, MISTRAL])
def test_too_many_heads_are_not_taken_for_missing_ranks(name, tmp_path, out):
    source = native.copy(name, tmp_path / "release", n_heads=10**12, head_dim=8)
    with pytest.raises(DamagedError, match="its settings imply"):
        weightferry.convert(source, out)


def test_the_file_of_another_model_is_noticed(tmp_path, out):
    file = native.copy(LLAMA_3, tmp_path / "release") / "consolidated.01.pth"
    state = torch.load(file)
    torch.save(state | {"norm.weight": state["norm.weight"] + 1}, file)
    with pytest.raises(WeightferryError, match=r"norm\.weight should be the same"):
        weightferry.convert(file.parent, out)


def test_the_report_says_how_use_scaled_rope_was_read(out):
    report = weightferry.convert(native.sample(LLAMA_3) / "checkpoint", out)
    assert any("--set rope_scaling_factor=32" in note for note in report.notes)
    assert models.settings(out)["rope_parameters"]["factor"] == 8


def test_use_scaled_rope_is_not_guessed_at_the_size_of_llama_3_2(tmp_path, out):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 16}
    source = native.copy(LLAMA_3, tmp_path / "release", dim=2048, n_layers=16, head_dim=8)
    for file in source.glob("*.pth"):
        wide = {
            re.sub(r"layers\.0", f"layers.{layer}", name): torch.zeros(()).expand(
                [sizes["hidden_size"] if size == 32 else size for size in tensor.shape]
            )
            for name, tensor in torch.load(file).items()
            for layer in range(sizes["num_hidden_layers"])
            if "layers.1" not in name
        }
        torch.save(wide, file)
    with pytest.raises(RefusedError, match=r"two different scaling factors.*factor=8.*factor=32"):
        weightferry.convert(source, out)
    chosen = weightferry.open(source, set={"rope_scaling_factor": 32})
    assert chosen.architecture.rope_scaling.factor == 32


def test_the_base_settles_the_factor_and_the_tie(tmp_path, out):
    source = native.copy(LLAMA_3, tmp_path / "release")
    for file in source.glob("*.pth"):
        state = torch.load(file)
        torch.save(state | {"output.weight": state["tok_embeddings.weight"]}, file)
    rope = models.config(native.sample(LLAMA_3) / "expected_hf")["rope_parameters"] | {"factor": 32}
    base = native.base(LLAMA_3, tmp_path / "base", rope_parameters=rope, tie_word_embeddings=True)
    weightferry.convert(source, out, base=base)
    assert models.settings(out)["rope_parameters"] == rope
    assert "lm_head.weight" not in models.weights(out)
    with pytest.raises(WeightferryError, match="declared tied"):
        weightferry.convert(native.sample(LLAMA_3) / "checkpoint", tmp_path / "other", base=base)


@pytest.mark.parametrize(
    ("name", "theta"), [(LLAMA_2, 10_000), (LLAMA_3, 500_000), (MISTRAL, 1_000_000)]
)
def test_an_absent_rope_theta_is_the_default_of_the_makers_code(name, theta, tmp_path):
    found = weightferry.open(native.copy(name, tmp_path / "release", rope_theta=None))
    assert found.architecture.rope_theta == theta


@pytest.mark.parametrize(
    "params",
    [{"moe_args": {"num_experts": 16}}, {"yarn": {"factor": 16}}, {"causal": False}],
    ids=lambda params: next(iter(params)),
)
def test_a_setting_that_cannot_be_carried_stops_the_run(params, tmp_path, out):
    with pytest.raises(RefusedError, match=next(iter(params))):
        weightferry.convert(native.copy(MISTRAL, tmp_path / "release", **params), out)


def test_a_repository_with_both_forms_is_read_as_hf_unless_the_file_is_named(tmp_path):
    both = native.copy(MISTRAL, tmp_path / "both")
    shutil.copytree(native.sample(MISTRAL) / "expected_hf", both, dirs_exist_ok=True)
    assert weightferry.open(both).format == "hf"
    assert weightferry.open(both / "consolidated.safetensors").format == "mistral"


def _with_rows(folder, rows):
    """Mistral's sample with a vocabulary of that size."""
    file = native.copy(MISTRAL, folder, vocab_size=rows) / "consolidated.safetensors"
    larger = {name: torch.ones(rows, 20).bfloat16() for name in ("tok_embeddings", "output")}
    save_file(load_file(file) | {f"{name}.weight": t for name, t in larger.items()}, file)
    return folder


_RANKED = [bytes([byte]) for byte in range(256)]
_RANKED += [
    b"he",
    b"th",
    b"the",
    b" t",
    b" the",
    b"at",
    b"re",
    b"atre",
    b"23",
    b"\xc3\xaf",
    b"\n\n",
]


def _ranks_of(piece):
    """tiktoken's rule: join the neighbours that make the token of the lowest rank."""
    parts = [bytes([byte]) for byte in piece]
    while joins := [
        (_RANKED.index(a + b), at)
        for at, (a, b) in enumerate(zip(parts, parts[1:], strict=False))  # noqa: RUF007
        if a + b in _RANKED
    ]:
        at = min(joins)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return list(map(_RANKED.index, parts))


def test_llama_3s_table_becomes_a_tokenizer_json(tmp_path, out):
    source = _with_rows(tmp_path / "release", len(_RANKED) + 256)
    lines = (b"%s %d\r\n" % (base64.b64encode(token), n) for n, token in enumerate(_RANKED))
    (source / "tokenizer.model").write_bytes(b"".join(lines))
    weightferry.convert(source, out)
    tokenizer, first = transformers.AutoTokenizer.from_pretrained(out), len(_RANKED)
    pieces = [b"the", b" theatre", b" ", b"123", b"45", b"\n\n", "naïve".encode()]
    ids = [first, *(rank for piece in pieces for rank in _ranks_of(piece)), first + 9]
    assert tokenizer(b"".join(pieces).decode() + "<|eot_id|>").input_ids == ids
    assert models.config(out)["eos_token_id"] == [first + 1, first + 9]
    assert [tokenizer.decode(tokenizer(text).input_ids[1:]) for text in TEXTS] == TEXTS


def test_tekken_becomes_a_tokenizer_json(tmp_path, out):
    size, count = len(_RANKED) + 29, 30  # the model has all but the last of the tokens
    source = _with_rows(tmp_path / "release", size)
    config = {"pattern": r"\s*\S+", "default_vocab_size": size, "default_num_special_tokens": count}
    vocab = [
        {"rank": n, "token_bytes": base64.b64encode(t).decode()} for n, t in enumerate(_RANKED)
    ]
    (source / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    weightferry.convert(source, out)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    ids = [count + rank for piece in (b"the", b" theatre") for rank in _ranks_of(piece)]
    assert tokenizer("[INST]the theatre").input_ids == [1, 3, *ids]
    assert len(tokenizer) == size


@pytest.mark.parametrize("name", ["release/tokenizer.model.v3", "tokenizer.model"])
def test_a_sentencepiece_model_loads_from_where_the_release_has_it(name, tmp_path, out):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 9),
        model_writer=trained,
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    source = _with_rows(tmp_path / "release", 290)
    (tmp_path / name).write_bytes(trained.getvalue())
    weightferry.convert(source, out)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ours = transformers.AutoTokenizer.from_pretrained(out)
    assert ours(TEXTS).input_ids == theirs.encode(TEXTS, add_bos=True)


def test_a_damaged_tokenizer_is_named(tmp_path, out):
    source = native.copy(LLAMA_3, tmp_path / "release")
    (source / "tokenizer.model").write_bytes(b"IQ== 0\nIg=")
    with pytest.raises(DamagedError, match=r"tokenizer\.model"):
        weightferry.convert(source, out)


def test_mistral_finetune_needs_a_flag_only_for_an_adapter_that_is_not_merged(tmp_path, out):
    source = native.copy("mistral_consolidated", tmp_path / "run", lora={"enable": True, "rank": 4})
    weightferry.convert(source, out)
    native.assert_same_model(out, native.sample("mistral_consolidated") / "expected_hf")
    (source / "lora.safetensors").touch()
    with pytest.raises(RefusedError, match="--accept lora"):
        weightferry.open(source)


@pytest.mark.parametrize(("controls", "is_kept"), [([], False), (["[INST]", "[/INST]"], True)])
def test_the_bases_tokenizer_is_taken_only_if_it_has_the_same_ids(controls, is_kept, tmp_path, out):
    def release(folder, symbols):
        native.copy("mistral_consolidated", folder)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"]),
            model_prefix=folder / "tokenizer",
            vocab_size=34,
            model_type="bpe",
            control_symbols=symbols,
            minloglevel=2,
        )
        return folder

    weightferry.convert(release(tmp_path / "older", []), base := tmp_path / "base")
    source = release(tmp_path / "source", controls)
    report = weightferry.convert(source, out, base=base)
    assert (out / "tokenizer.model").read_bytes()[:300] == (
        source / "tokenizer.model"
    ).read_bytes()[:300]
    assert ("Kept the checkpoint's own" in "".join(report.warnings)) == is_kept
