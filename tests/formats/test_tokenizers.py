"""A tokenizer loads where it goes, with the same ids: in NeMo, and in transformers 4 and 5."""

import io
import json
import shutil
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import pytest
import sentencepiece
import transformers
from huggingface_hub import snapshot_download
from support import models, samples
from transformers.models.auto import tokenization_auto as auto

import weightferry
from weightferry import DamagedError, RefusedError, UsageError
from weightferry.dialects.hf.families import by_model_type
from weightferry.side_files import forced_classes

TEXTS = ["Hello  world, 12345 times\n\n é中 <|im_start|>user</s> ends", " <|endoftext|>x"]
REAL = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
FILES = ["token*.json", "special_tokens_map.json", "vocab.json", "merges.txt"]


def ids_in_5(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [tokenizer(text, **options)["input_ids"] for text in TEXTS]


@pytest.fixture
def ids_in_4(transformers_4):
    def of(folder):
        encoded = transformers_4("tokenize", folder=folder, texts=TEXTS)
        assert all("token_type_ids" not in inputs for inputs in encoded)  # `generate` refuses them
        return [inputs["input_ids"] for inputs in encoded]

    return of


def without_tokenizer(folder):
    for file in (*folder.glob("tokenizer*"), *folder.glob("chat_template*")):
        file.unlink()
    return folder


def train_sentencepiece(file, size=400, **options):
    lines = Path(__file__).read_text().splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        vocab_size=size,
        minloglevel=2,
        **{"model_type": "bpe", "byte_fallback": True} | options,
    )
    file.write_bytes(model.getvalue())
    return file


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Small models with real tokenizers, as published and as transformers 5 saves them again."""
    root = tmp_path_factory.mktemp("real")
    for name, repository in REAL.items():
        recipe, rows = ("gpt2", 50257) if name == "gpt2" else ("llama", 49160)
        folder = without_tokenizer(models.save(root / name, recipe, vocab_size=rows))
        (folder / "generation_config.json").unlink()
        again = shutil.copytree(folder, root / f"{name} saved again")
        snapshot = Path(snapshot_download(repository, allow_patterns=FILES))
        for file in (file for pattern in FILES for file in snapshot.glob(pattern)):
            shutil.copy(file, folder)
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(again)
    return root


@pytest.mark.parametrize("name", ["gpt2", "gpt2 saved again", "smol", "smol saved again"])
def test_nemo_loads_a_real_tokenizer_and_it_comes_back_as_it_was(name, real, tmp_path, out, nemo):
    source, written = real / name, tmp_path / "nemo"
    weightferry.convert(source, written, "nemo", verify=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    assert nemo("tokenize", folder=written, texts=TEXTS) == {
        "ids": ids_in_5(source, add_special_tokens=False),
        "size": len(tokenizer),
        "ends": [tokenizer.bos_token_id, tokenizer.eos_token_id],
    }
    weightferry.convert(written, out)
    ours, theirs = models.contents(out), models.contents(source)
    assert ours.keys() == theirs.keys()
    assert ours["tokenizer_config.json"] == theirs["tokenizer_config.json"]


def test_nemo_loads_the_generic_class_of_transformers_5(out, nemo):
    source = samples.folders("forks")["tokenizer_saved_by_transformers_5"] / "checkpoint"
    report = weightferry.convert(source, out, "nemo")
    assert "tokenizer_class in tokenizer_config.json" in "".join(report.notes)
    found = nemo("tokenize", folder=out, texts=TEXTS)["ids"]
    assert found == ids_in_5(source, add_special_tokens=False)


def test_nemo_runs_a_tokenizers_own_code_only_on_the_users_word(llama, out, nemo):
    expected = ids_in_5(llama, add_special_tokens=False)
    (llama / "splitting.py").write_text(
        "import transformers\nclass Mine(transformers.PreTrainedTokenizerFast): pass\n"
    )
    own = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": [None, "splitting.Mine"]}}
    (llama / "tokenizer_config.json").write_text(json.dumps(own | {"eos_token": "</s>"}))
    with pytest.raises(RefusedError, match="--accept trust_remote_code"):
        weightferry.convert(llama, out, "nemo")
    weightferry.convert(llama, out, "nemo", accept=["trust_remote_code"])
    assert nemo("tokenize", folder=out, texts=TEXTS)["ids"] == expected


def test_megatron_finds_gpt2s_class_and_its_end_of_document(real, out):
    weightferry.convert(real / "gpt2", out, "megatron")
    folder = out / "release/tokenizer"
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token_id == 50256
    assert ids_in_5(folder) == ids_in_5(real / "gpt2")


def test_an_adapted_config_that_the_user_changed_is_kept(real, tmp_path, out):
    weightferry.convert(real / "gpt2", run := tmp_path / "run", "megatron")
    file = run / "release/tokenizer/tokenizer_config.json"
    file.write_text(file.read_text().replace("1024", "2048"))
    weightferry.convert(run, out)
    assert (out / file.name).read_text() == file.read_text()


def run_with(tokenizer, source, folder):
    """A run as training leaves it: with the tokenizer saved again, and none of our files."""
    weightferry.convert(source, folder, "megatron")
    (folder / "release/weightferry.json").unlink()
    shutil.rmtree(folder / "release/tokenizer")
    tokenizer.save_pretrained(folder / "release/tokenizer")
    return folder


@pytest.mark.parametrize("name", REAL)
def test_the_bases_tokenizer_saved_again_gives_the_bases_files(name, real, tmp_path, out, ids_in_4):
    base = real / name
    run = run_with(transformers.AutoTokenizer.from_pretrained(base), base, tmp_path / "run")
    weightferry.convert(run, out, base=base)
    ours, theirs = models.contents(out), models.contents(base)
    assert ours.keys() == theirs.keys()
    assert all(ours[n] == theirs[n] for n in theirs if not n.startswith(("config", "model")))
    assert ids_in_4(out) == ids_in_4(base)


def test_diff_says_that_a_tokenizer_was_only_saved_again(real, tmp_path, out):
    base = real / "smol"
    run = run_with(transformers.AutoTokenizer.from_pretrained(base), base, tmp_path / "run")
    weightferry.convert(run, out, base=base)
    found = weightferry.diff(run, out)
    assert found.tokenizer
    assert "give diff the same --base" in "".join(found.notes)
    assert weightferry.diff(run, out, base=base).same


@pytest.mark.parametrize("with_base", [True, False])
def test_a_runs_own_tokenizer_is_adapted(with_base, real, tmp_path, out, ids_in_4):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base := real / "smol")
    tokenizer.add_tokens(["world"])
    tokenizer.add_tokens(["Hello  w"])
    run = run_with(tokenizer, base, tmp_path / "run")
    notes = "".join(weightferry.convert(run, out, **{"base": base} if with_base else {}).notes)
    assert ids_in_4(out) == ids_in_5(out) == [tokenizer(text)["input_ids"] for text in TEXTS]
    assert "extra_special_tokens in tokenizer_config.json" in notes
    assert "stop tokens may be incomplete" in notes


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        ("LlamaTokenizer", {"add_bos_token": False}),
        ("LlamaTokenizer", {"add_bos_token": True, "add_prefix_space": False}),
        ("GemmaTokenizer", {"add_bos_token": False, "add_eos_token": True}),
    ],
)
def test_sentencepiece_classes_that_transformers_5_saved(cls, options, tmp_path, out, ids_in_4):
    (folder := tmp_path / "tokenizer").mkdir()
    model = train_sentencepiece(folder / "tokenizer.model")
    tokenizer = getattr(transformers, cls).from_pretrained(folder, **options)
    model.unlink()
    tokenizer.save_pretrained(folder)
    weightferry.convert(models.save(tmp_path / "model", vocab_size=420), out, tokenizer=folder)
    assert ids_in_4(out) == ids_in_5(out) == [tokenizer(text)["input_ids"] for text in TEXTS]


def test_megatrons_folder_splits_text_as_the_source_does(copy_of, out):
    """Phi-3 and Mistral name Llama's class, which transformers 5 ignores for those models."""
    file = (source := copy_of("phi3")) / "tokenizer_config.json"
    file.write_text(file.read_text().replace("PreTrainedTokenizerFast", "LlamaTokenizer"))
    weightferry.convert(source, out, "megatron")
    assert ids_in_5(out / "release/tokenizer") == ids_in_5(source)


def test_an_export_with_a_generation_config_has_no_doubt(saved, tmp_path, out):
    weightferry.convert(saved("llama"), tmp_path / "run", "megatron")
    assert "stop tokens" not in "".join(weightferry.convert(tmp_path / "run", out).notes)


@pytest.mark.parametrize("name", ["tokenizer.model", "mine_32k.model"])
def test_a_sentencepiece_file_is_shipped_and_not_its_neighbour(name, llama, tmp_path, out):
    file = train_sentencepiece(llama / name)
    weightferry.convert(models.save(tmp_path / "model", vocab_size=400), out, tokenizer=file)
    assert not (out / "tokenizer.json").exists()
    assert (out / "tokenizer.model").read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    "options", [{}, {"model_type": "unigram", "bos_id": -1, "hard_vocab_limit": False}]
)
def test_a_gpt_with_sentencepiece_gets_a_class_that_reads_it(options, tmp_path, out, ids_in_4):
    """As NeMo 1 trains them. GPT-2's class fails in transformers 4, and has other ids in 5."""
    file = train_sentencepiece(tmp_path / "pieces.model", **options)
    source = without_tokenizer(models.save(tmp_path / "model", "gpt2", vocab_size=400))
    weightferry.convert(source, tmp_path / "run", "nemo", tokenizer=file)
    weightferry.convert(tmp_path / "run", out, verify=True)
    pieces = sentencepiece.SentencePieceProcessor(str(file))
    # In the first text, transformers takes "</s>" for the token, and SentencePiece does not.
    assert ids_in_4(out)[1] == ids_in_5(out)[1] == pieces.encode(TEXTS[1])
    assert len(transformers.AutoTokenizer.from_pretrained(out)) == pieces.get_piece_size()
    assert weightferry.diff(tmp_path / "run", out).same


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("qwen2"), "qwen2", vocab_size=50257)


def test_the_forced_classes_are_those_of_transformers():
    forced = {
        name: class_name
        for name in by_model_type().keys() & auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        if (class_name := auto.TOKENIZER_MAPPING_NAMES[name]) != "TokenizersBackend"
    }
    assert forced.keys() == forced_classes.FORCED.keys()
    generic = {
        n for n in by_model_type() if auto.TOKENIZER_MAPPING_NAMES.get(n) == "TokenizersBackend"
    }
    assert generic == forced_classes.GENERIC_ONLY
    for name, class_name in forced.items():
        module = sys.modules[getattr(transformers, class_name).__module__]
        assert forced_classes.FORCED[name].splits_at == module.PRETOKENIZE_REGEX


@pytest.mark.parametrize("through", ["hf", "megatron", "a run"])
def test_an_export_as_qwen2_keeps_the_ids_of_another_tokenizer(
    through, qwen2, real, tmp_path, out, ids_in_4
):
    weightferry.convert(qwen2, first := tmp_path / "first", "hf", tokenizer=real / "gpt2")
    if through != "hf":
        weightferry.convert(qwen2, first := tmp_path / "run", "megatron", tokenizer=real / "gpt2")
        assert ids_in_5(first / "release/tokenizer") == ids_in_5(real / "gpt2")
    if through == "a run":
        (first / "release/weightferry.json").unlink()
    weightferry.convert(first, out, "hf", verify=True)
    assert models.config(out)["model_type"] == "qwen2"
    assert ids_in_4(out) == ids_in_5(out) == ids_in_5(real / "gpt2")
    assert weightferry.diff(first, out).same


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe_text_ep2"])
def test_an_export_of_qwen3_5_keeps_the_ids_and_the_size_of_its_tokenizer(name, out):
    sample = samples.folders("families")[name]
    own = transformers.TokenizersBackend.from_pretrained(sample / "expected_hf")
    weightferry.convert(sample / "checkpoint", out, tokenizer=sample / "expected_hf")
    loaded, text = transformers.AutoTokenizer.from_pretrained(out), own.decode([20, 30, 40])
    assert (loaded.encode(text), len(loaded)) == (own.encode(text), len(own))


def with_qwens_rules(source, folder, class_name):
    transformers.Qwen2Tokenizer.from_pretrained(source).save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": class_name}))
    return folder


def test_other_rules_under_qwens_class_are_kept(qwen2, real, tmp_path, out):
    transformers.Qwen3_5Tokenizer.from_pretrained(real / "gpt2").save_pretrained(tmp_path / "own")
    (tmp_path / "own/tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    weightferry.convert(qwen2, out, tokenizer=tmp_path / "own")
    splitter = transformers.AutoTokenizer.from_pretrained(out).backend_tokenizer.pre_tokenizer
    assert len(splitter.pre_tokenize_str("हिन्दी")) == 1  # Qwen2's rules split at each vowel sign


def test_qwens_own_rules_under_another_class_need_no_edit(qwen2, real, tmp_path, out):
    own = with_qwens_rules(real / "gpt2", tmp_path / "own", "LlamaTokenizerFast")
    weightferry.convert(qwen2, out, tokenizer=own)
    name = "tokenizer_config.json"
    assert (out / name).read_bytes() == (own / name).read_bytes()


def test_an_export_as_qwen2_stops_for_a_tokenizer_that_cannot_keep_its_ids(qwen2, tmp_path, out):
    file = train_sentencepiece(tmp_path / "mine.model")
    with pytest.raises(RefusedError, match=r"--model llama.*--accept tokenizer_class"):
        weightferry.convert(qwen2, out, tokenizer=file)
    weightferry.convert(qwen2, out, tokenizer=file, model="llama")
    pieces = sentencepiece.SentencePieceProcessor(str(file))
    assert transformers.AutoTokenizer.from_pretrained(out).tokenize("def test") == pieces.encode(
        "def test", out_type=str
    )


@pytest.mark.parametrize("recipe", ["granite", "olmo3"])
def test_megatron_splits_text_as_the_model_does_under_gpt2s_class(recipe, real, tmp_path, out):
    source = without_tokenizer(models.save(tmp_path / "model", recipe, vocab_size=50257))
    with_qwens_rules(real / "gpt2", source, "GPT2Tokenizer")
    weightferry.convert(source, out, "megatron")
    assert ids_in_5(out / "release/tokenizer") == ids_in_5(source) != ids_in_5(real / "gpt2")


CHANGES = {
    "marker": lambda tokenizer: tokenizer.add_special_tokens({"extra_special_tokens": ["ime"]}),
    "word": lambda tokenizer: tokenizer.add_tokens(["world"]),
    "pad": lambda tokenizer: setattr(tokenizer, "pad_token", tokenizer.eos_token),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_adds_no_id_is_kept(change, real, tmp_path, out, ids_in_4):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base := real / "gpt2")
    CHANGES[change](tokenizer)
    assert len(tokenizer) == 50257
    weightferry.convert(run := run_with(tokenizer, base, tmp_path / "run"), out, base=base)
    assert ids_in_4(out) == ids_in_5(out) == [tokenizer(text)["input_ids"] for text in TEXTS]
    assert transformers.AutoTokenizer.from_pretrained(out).pad_token == tokenizer.pad_token
    found = weightferry.diff(run, base)
    if change == "pad":
        assert "pad_token is" in "".join(found.notes)
    else:
        assert ids_in_5(out) != ids_in_5(base)
        assert "among its added tokens" in "".join(found.tokenizer)


def with_config(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def bare(folder, recipe="llama", rows=400, **config):
    """A model without a tokenizer, and with these keys in its config."""
    without_tokenizer(models.save(folder, recipe, vocab_size=rows))
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(models.config(folder) | config))
    return folder


LLAMAS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
GEMMAS = LLAMAS | {
    "pad_id": 0,
    "eos_id": 1,
    "bos_id": 2,
    "unk_id": 3,
    "add_dummy_prefix": False,
    "eos_piece": "<eos>",
    "bos_piece": "<bos>",
    "user_defined_symbols": ["\n", "▁▁", "▁▁▁"],
}


@pytest.mark.parametrize("name", ["Llama", "Gemma", "Qwen2", "GPTNeoX"])
def test_what_a_class_adds_by_itself_is_no_change(name, real, tmp_path, out):
    base = bare(tmp_path / "base", rows=50300)
    if name in ("Llama", "Gemma"):
        options = GEMMAS if name == "Gemma" else LLAMAS | {"control_symbols": ["[INST]"]}
        train_sentencepiece(base / "tokenizer.model", **options)
    else:
        for file in ("vocab.json", "merges.txt"):
            shutil.copy(real / "gpt2" / file, base)
    added = {"Gemma": {"mask_token": None}, "GPTNeoX": {"pad_token": "<|endoftext|>"}}
    with_config(base, tokenizer_class=f"{name}Tokenizer", **added.get(name, {}))
    run = run_with(transformers.AutoTokenizer.from_pretrained(base), base, tmp_path / "run")
    assert "files from --base" in "".join(weightferry.convert(run, out, base=base).notes)


def run_of_files(files, base, folder):
    weightferry.convert(base, folder, "megatron")
    (folder / "release/weightferry.json").unlink()
    shutil.rmtree(own := folder / "release/tokenizer", ignore_errors=True)
    own.mkdir()
    for file in files:
        shutil.copy(file, own)
    return folder


@pytest.mark.parametrize("names", ["tokenizer.model", "vocab.json merges.txt", "tokenizer.json"])
def test_the_bases_bare_vocabulary_gives_the_bases_files(names, real, tmp_path, out):
    base = shutil.copytree(real / "smol", tmp_path / "base")
    if names == "tokenizer.model":
        train_sentencepiece((base := bare(tmp_path / "pieces", rows=401)) / names, **LLAMAS)
        (base / "added_tokens.json").write_text('{"<|end|>": 400}')
        with_config(base, tokenizer_class="LlamaTokenizer", eos_token="<|end|>", chat_template="x")
    (base / "generation_config.json").write_text('{"eos_token_id": [400, 7]}')
    run = run_of_files([base / name for name in names.split()], base, tmp_path / "run")
    weightferry.convert(run, out, base=base)
    ours, theirs = models.contents(out), models.contents(base)
    assert all(ours[n] == theirs[n] for n in theirs if not n.startswith(("config", "model")))


def test_a_bare_vocabulary_gives_a_base_that_has_it_in_another_file(real, tmp_path, out):
    base = bare(tmp_path / "base", rows=50258)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real / "gpt2")
    tokenizer.add_tokens(["<|user|>"])
    tokenizer.save_pretrained(base)
    pair = [real / "gpt2/vocab.json", real / "gpt2/merges.txt"]
    weightferry.convert(run := run_of_files(pair, base, tmp_path / "run"), out, base=base)
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()

    merges = run / "release/tokenizer/merges.txt"
    lines = merges.read_text().splitlines(keepends=True)
    merges.unlink()
    merges.write_text("".join(lines[:-1]))
    report = weightferry.convert(run, tmp_path / "other", base=base)
    assert "Kept the checkpoint's own tokenizer" in "".join(report.notes)


def test_a_bare_vocabulary_stays_if_the_run_has_no_rows_for_the_bases_tokens(kinds, tmp_path, out):
    base = bare(tmp_path / "base", rows=5001)
    file = shutil.copy(kinds["Llama's"], base / "tokenizer.model")
    (base / "added_tokens.json").write_text('{"<|end|>": 5000}')
    run = run_of_files([file], bare(tmp_path / "smaller"), tmp_path / "run")
    assert "added_tokens.json" not in weightferry.convert(run, out, base=base).side_files


def test_a_base_may_have_a_token_without_a_row(tmp_path, out):
    """Gemma 3 1B has the token for images of its larger siblings."""
    base = models.save(tmp_path / "base", vocab_size=1024)
    (base / "added_tokens.json").write_text('{"<image>": 1024}')
    run = run_of_files([], base, tmp_path / "run")
    assert "added_tokens.json" in weightferry.convert(run, out, base=base).side_files
    assert models.config(out)["vocab_size"] == 1024


def test_a_base_that_transformers_5_saved_loads_in_4(real, tmp_path, out, ids_in_4):
    base = real / "smol saved again"
    report = weightferry.convert(run_of_files([], base, tmp_path / "run"), out, base=base)
    assert ids_in_4(out) == ids_in_5(out) == ids_in_5(base)
    assert "extra_special_tokens in tokenizer_config.json" in "".join(report.notes)
    weightferry.convert(base, copy := tmp_path / "copy", "hf")
    name = "tokenizer_config.json"
    assert (copy / name).read_bytes() == (base / name).read_bytes()


PLAIN_TEXTS = ["def test(out):", "  two  spaces\n\n     and\ta tab", " é \ufb01 中 <x>the file "]
KINDS = {
    "Llama's": LLAMAS,
    "Gemma's": GEMMAS,
    "no space first": LLAMAS | {"add_dummy_prefix": False},
    "own symbols": LLAMAS | {"user_defined_symbols": ["<x>"], "bos_id": -1, "eos_piece": "<eod>"},
    "normalising": {"byte_fallback": False},
    "unigram": {"model_type": "unigram", "hard_vocab_limit": False},
}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    return {kind: train_sentencepiece(root / f"{kind}.model", **KINDS[kind]) for kind in KINDS}


@pytest.mark.parametrize("recipe", ["llama", "mistral", "gemma"])
def test_a_lone_sentencepiece_model_keeps_its_ids(recipe, kinds, tmp_path, transformers_4):
    source = bare(tmp_path / "model", recipe)
    for kind, file in kinds.items():
        weightferry.convert(source, out := tmp_path / kind, tokenizer=file)
        pieces = sentencepiece.SentencePieceProcessor(str(file))
        is_familys = kind == ("Gemma's" if recipe == "gemma" else "Llama's")
        expected = pieces.encode(PLAIN_TEXTS, add_bos=is_familys)
        in_4 = transformers_4("tokenize", folder=out, texts=PLAIN_TEXTS)
        assert [inputs["input_ids"] for inputs in in_4] == expected, kind
        in_5 = transformers.AutoTokenizer.from_pretrained(out)
        assert in_5(PLAIN_TEXTS).input_ids == expected, kind
        assert (len(in_5), in_5.eos_token_id) == (len(pieces), pieces.eos_id()), kind
        assert in_5.is_fast or kind in ("normalising", "unigram")


def test_a_bases_lone_sentencepiece_model_keeps_its_ids(kinds, tmp_path, out):
    base = bare(tmp_path / "base", "gemma")
    file = shutil.copy(kinds["unigram"], base / "tokenizer.model")
    weightferry.convert(run_of_files([file], base, tmp_path / "run"), out, base=base)
    found = transformers.AutoTokenizer.from_pretrained(out)(PLAIN_TEXTS).input_ids
    assert found == sentencepiece.SentencePieceProcessor(str(file)).encode(PLAIN_TEXTS)


@pytest.mark.parametrize("config", [None, {"model_max_length": 64}])
def test_nemo_and_megatron_keep_the_ids_of_a_sentencepiece_model(config, kinds, tmp_path, nemo):
    source = bare(tmp_path / "model")
    pieces = sentencepiece.SentencePieceProcessor(str(kinds["unigram"]))
    shutil.copy(kinds["unigram"], source / "tokenizer.model")
    if config:
        with_config(source, **config)
    weightferry.convert(source, run := tmp_path / "nemo", "nemo")
    assert nemo("tokenize", folder=run, texts=PLAIN_TEXTS)["ids"] == pieces.encode(PLAIN_TEXTS)
    report = weightferry.convert(source, other := tmp_path / "megatron", "megatron")
    if config:
        loaded = transformers.AutoTokenizer.from_pretrained(other / "release/tokenizer")
        assert loaded(PLAIN_TEXTS).input_ids == pieces.encode(PLAIN_TEXTS)
    else:
        assert "SentencePieceTokenizer" in report.how_to_load
    weightferry.convert(run, back := tmp_path / "back")
    assert models.contents(back).keys() == models.contents(source).keys()


@pytest.mark.parametrize("recipe", ["mixtral", "qwen2"])
def test_gpt2s_two_files_load_where_their_class_is_ignored(recipe, real, tmp_path, out, ids_in_4):
    (own := tmp_path / "own").mkdir()
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(real / "gpt2" / name, own)
    source = bare(tmp_path / "model", recipe, 50257)
    weightferry.convert(source, run := tmp_path / "run", "megatron", tokenizer=own)
    weightferry.convert(run, out, verify=True)
    expected = ids_in_5(real / "gpt2")
    assert ids_in_4(out) == ids_in_5(out) == ids_in_5(run / "release/tokenizer") == expected
    assert weightferry.diff(run, out).same


def test_qwens_two_files_keep_qwens_rules_in_megatron(real, tmp_path, out):
    source = bare(tmp_path / "model", "qwen3", 50257)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(real / "gpt2" / name, source)
    weightferry.convert(source, out, "megatron")
    assert ids_in_5(out / "release/tokenizer") == ids_in_5(source) != ids_in_5(real / "gpt2")


@pytest.fixture
def wordpiece(tmp_path):
    """As Chinese GPT-2 models are published: only config.json names the class."""
    source = bare(tmp_path / "wordpiece", "gpt2", tokenizer_class="BertTokenizer")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "world", "time", "##s", "中"]
    (source / "vocab.txt").write_text("\n".join(words) + "\n")
    return source


def test_the_class_in_the_models_config_goes_with_the_tokenizer(wordpiece, tmp_path, out, nemo):
    weightferry.convert(wordpiece, run := tmp_path / "nemo", "nemo")
    found = nemo("tokenize", folder=run, texts=TEXTS)["ids"]
    assert found == ids_in_5(wordpiece, add_special_tokens=False)
    weightferry.convert(wordpiece, other := tmp_path / "megatron", "megatron")
    weightferry.convert(bare(tmp_path / "llama"), named := tmp_path / "named", tokenizer=wordpiece)
    assert ids_in_5(other / "release/tokenizer") == ids_in_5(named) == ids_in_5(wordpiece)
    weightferry.convert(run, out)
    assert models.contents(out).keys() == models.contents(wordpiece).keys()
    assert models.config(out)["tokenizer_class"] == "BertTokenizer"


@pytest.mark.parametrize("model_type", ["gpt2", "next_month"])
def test_the_class_of_a_replaced_tokenizer_goes(model_type, wordpiece, kinds, tmp_path, out):
    config = models.config(wordpiece) | {"model_type": model_type}
    (wordpiece / "config.json").write_text(json.dumps(config))
    file = shutil.copy(kinds["unigram"], tmp_path / "spiece.model")
    weightferry.convert(wordpiece, out, tokenizer=file)
    assert "tokenizer_class" not in models.config(out)
    found = transformers.AutoTokenizer.from_pretrained(out)(PLAIN_TEXTS).input_ids
    assert found == sentencepiece.SentencePieceProcessor(str(file)).encode(PLAIN_TEXTS)


def test_a_vocabulary_that_only_a_class_can_read_is_refused(wordpiece, llama, out):
    with pytest.raises(UsageError, match="nothing that says how to split"):
        weightferry.convert(llama, out, tokenizer=wordpiece / "vocab.txt")


def test_a_start_token_that_neoxs_class_would_drop_is_kept(real, tmp_path, out, ids_in_4):
    tokenizer = transformers.GPTNeoXTokenizer.from_pretrained(real / "gpt2", add_bos_token=True)
    tokenizer.save_pretrained(own := tmp_path / "own")
    weightferry.convert(bare(tmp_path / "model", rows=50258), out, tokenizer=own)
    assert ids_in_4(out) == ids_in_5(out) == [tokenizer(text)["input_ids"] for text in TEXTS]


@pytest.mark.parametrize("zeros", [True, False])
@pytest.mark.parametrize("kind", ["Llama's", "unigram", "merges"])
def test_half_of_a_vocabulary_is_refused(kind, zeros, kinds, real, tmp_path, out):
    source, name = bare(tmp_path / "model"), "tokenizer.model"
    if kind == "merges":
        shutil.copy(real / "gpt2/vocab.json", source)
        name = "merges.txt"
    data = kinds.get(kind, real / "gpt2" / name).read_bytes()
    (source / name).write_bytes(data[: len(data) // 2].ljust(zeros * len(data), b"\0"))
    with pytest.raises(DamagedError, match=f"{name}: .* cut short"):
        weightferry.convert(source, out)


def test_a_lone_tekken_file_gets_a_tokenizer_json(tmp_path, out):
    table = [{"rank": n, "token_bytes": b64encode(bytes([n])).decode()} for n in range(256)]
    config = {"pattern": r"\S+|\s+", "default_vocab_size": 286, "default_num_special_tokens": 30}
    (file := tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": table}))
    weightferry.convert(models.save(tmp_path / "model", vocab_size=286), out, tokenizer=file)
    assert ids_in_5(out)[1] == [1, *(30 + byte for byte in TEXTS[1].encode())]


def test_a_lone_tiktoken_table_is_refused(llama, tmp_path, out):
    (file := tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    with pytest.raises(UsageError, match="is a tiktoken table"):
        weightferry.convert(llama, out, "nemo", tokenizer=file)


def test_a_json_file_is_shipped_and_not_its_neighbour(real, llama, out, ids_in_4):
    file = Path(shutil.copy(real / "gpt2/tokenizer.json", llama / "tokenizer_v2.json"))
    weightferry.convert(real / "smol", out, tokenizer=file, accept=["vocab_size"])
    assert (out / "tokenizer.json").read_bytes() == file.read_bytes()
    assert ids_in_4(out) == ids_in_5(out) == ids_in_5(real / "gpt2")
    assert models.config(out)["eos_token_id"] == 50256


def test_megatrons_vocabulary_file_takes_its_merges(real, llama, out, nemo):
    shutil.copy(real / "gpt2/vocab.json", llama / "gpt2-vocab.json")
    shutil.copy(real / "gpt2/merges.txt", llama / "gpt2-merges.txt")
    weightferry.convert(real / "gpt2", out, "nemo", tokenizer=llama / "gpt2-vocab.json")
    assert nemo("tokenize", folder=out, texts=TEXTS)["ids"] == ids_in_5(real / "gpt2")


def test_a_folders_own_file_keeps_its_settings_but_no_rival(saved, llama, out):
    train_sentencepiece(llama / "tokenizer.model")
    report = weightferry.convert(saved("llama"), out, tokenizer=llama / "tokenizer.json")
    assert {"chat_template.jinja", "tokenizer_config.json"} <= set(report.side_files)
    assert "tokenizer.model" not in report.side_files


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_is_no_tokenizer_is_refused(name, llama, out):
    with pytest.raises(UsageError, match="holds no tokenizer"):
        weightferry.convert(llama, out, tokenizer=llama / name)


def peak_in_mib(*arguments, status=0):
    """Of the command alone: a child of pytest would count the memory that it was born with."""
    code = (
        "import resource, subprocess, sys\n"
        "status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode\n"
        "print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"
    )
    command = [sys.executable, "-c", code, sys.executable, "-m", "weightferry", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    found, peak = map(int, result.stdout.split())
    assert found == status, result.stderr
    return peak, result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="macOS counts memory in other units")
def test_a_tokenizer_of_gemma_3s_size_stays_under_the_least_ceiling(tmp_path, out):
    base = models.save(tmp_path / "base", vocab_size=262_144, tie_word_embeddings=True)
    whole = json.loads((base / "tokenizer.json").read_text())
    tokens = [*whole["model"]["vocab"], *(f'▁t,"{n:x}]' for n in range(262_144))][:262_144]
    merges = [[tokens[n % 262_000], tokens[n // 2]] for n in range(515_000)]
    vocab = {token: number for number, token in enumerate(tokens)}

    def save(folder, merges, indent):
        whole["model"] = {"type": "BPE", "vocab": vocab, "merges": "MERGES"}
        lines = json.dumps(merges, ensure_ascii=False, separators=(",\n" + " " * indent, ":"))
        (folder / "tokenizer.json").write_text(json.dumps(whole).replace('"MERGES"', lines))
        return (folder / "tokenizer.json").stat().st_size

    assert save(base, merges, 12) > 33e6
    weightferry.convert(base, run := tmp_path / "run", "megatron")
    (run / "release/weightferry.json").unlink()
    save(run / "release/tokenizer", [" ".join(pair) for pair in merges], 32)

    peak, report = peak_in_mib("convert", run, out, "--base", base, "--max-memory", "192MiB")
    assert peak < 192
    assert "the tokenizer's files from --base" in report
    merges[-1].reverse()
    vocab[tokens[-1]], vocab[tokens[-2]] = vocab[tokens[-2]], vocab[tokens[-1]]
    save(out, merges, 12)
    peak, report = peak_in_mib("diff", base, out, status=1)
    assert peak < 192
    assert "model.merges" in report
    assert "(262143 in A, 262142 in B)" in " ".join(report.split())
