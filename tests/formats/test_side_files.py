"""Only what a model needs travels with it, and no link leads a private file into the output."""

import ast
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import transformers
from support import adapters, models, samples

import weightferry
from weightferry import side_files
from weightferry.storage import locate

SECRET = "hf_SECRETSECRET"
PRIVATE = (
    *("tokenized_train.jsonl", "tokenize_data.sh", "tokenizer_train.py", "tokenizer.json.bak"),
    *("license.key", "license_key.txt", "notice_to_staff.md", "reward.model", "vocab.csv"),
    *("configuration_local.py", "modeling_old.py", "preprocessing_data.py", ".env"),
    *("chat_template_notes.md", "additional_chat_templates/notes.txt", "old_tokenizer/vocab.txt"),
)
TARGETS = ("hf", "megatron", "megatron-torch", "nemo", "cerebras")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def leaks(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return [file.name for file in files if SECRET.encode() in file.read_bytes()]


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


@pytest.fixture
def secret(tmp_path):
    write(tmp_path, {"home/token": SECRET})
    return tmp_path / "home/token"


@pytest.fixture
def with_code(copy_of):
    """Phi-3's releases have code of their own."""
    source = copy_of("phi3")
    models.edit_config(source, auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings |= {"auto_map": {"AutoTokenizer": ["splitting.Mine", None]}, "rules_file": "rules.txt"}
    needed = {
        "modeling_phi3.py": "import os\nfrom .sizes import (\n A, # x\n)\nfrom . import ops as o",
        "sizes.py": "try:\n    from .kernels.fast import run\nexcept ImportError: pass\n",
        "ops.py": "from .modeling_phi3 import Cycle\n",
        "kernels/fast.py": "from ..shared import thing\n",
        "shared.py": "thing = 1\n",
        "splitting.py": 'VOCAB_FILES_NAMES = {"vocab_file": "pieces.dat"}\n',
        "pieces.dat": "pieces",
        "rules.txt": "rules",
        "tokenizer_config.json": settings,
        "additional_chat_templates/tools.jinja": "{{ tools }}",
        "LICENSE-MODEL": "terms",
        "NOTICE.md": "notice",
    }
    write(source, needed | dict.fromkeys((*PRIVATE, "os.py", "kernels/slow.py"), SECRET))
    return source, needed


@pytest.mark.parametrize("to", TARGETS)
def test_what_is_needed_comes_back_and_nothing_private_leaves(to, with_code, tmp_path, out):
    source, needed = with_code
    weightferry.convert(source, tmp_path / "between", to, verify=True)
    report = weightferry.convert(tmp_path / "between", out, verify=True)
    assert not leaks(tmp_path / "between") + leaks(out)
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in needed)
    assert needed.keys() <= set(report.side_files)


def test_code_stays_behind_with_the_auto_map_that_named_it(with_code, out):
    source, _ = with_code
    models.edit_config(source, partial_rotary_factor=1.0)
    models.edit_config(source, "rope_parameters")
    report = weightferry.convert(source, out, model="mistral", verify=True)
    assert sorted(file.name for file in out.rglob("*.py")) == ["splitting.py"]
    assert "modeling_phi3.py" in "".join(report.left_behind)


@pytest.mark.parametrize(
    "path", ["../home/token", "HOME", ".env", "model.safetensors", "config.json", "a\0b", "x" * 999]
)
def test_a_config_cannot_name_a_file_that_is_not_a_side_file(path, llama, secret, out):
    write(llama, {".env": SECRET})
    path = path.replace("HOME", str(secret))
    write(llama, {"tokenizer_config.json": {"vocab_file": path, "auto_map": [f"{path}.Class"]}})
    report = weightferry.convert(llama, out)
    assert not leaks(out)
    assert path not in report.side_files


LINKED = ("LICENSE", "chat_template.jinja", "generation_config.json", "vocab.json", "merges.txt")


def spoil(folder, secret):
    """Private files, and links to a secret as text and as JSON."""
    write(secret.parent, {"credentials": {"token": SECRET, "key": SECRET}})
    write(folder, dict.fromkeys(PRIVATE, SECRET))
    for name in (*LINKED, "tokenizer.model", "added_tokens.json"):
        link(folder / name, secret.with_name("credentials") if name.endswith(".json") else secret)
    link(folder / "NOTICE", ".env")
    link(folder / "USE_POLICY.md", secret.with_name("absent"))


@pytest.mark.parametrize(
    ("kind", "folder"),
    [
        ("hf", ""),
        ("megatron", "release/tokenizer"),
        ("nemo", "context/nemo_tokenizer"),
        ("cerebras", ""),
    ],
)
def test_a_link_out_of_the_source_is_not_followed(kind, folder, saved, secret, tmp_path, out):
    weightferry.convert(saved("llama"), source := tmp_path / "source", kind)
    spoil(source / folder, secret)
    report = weightferry.convert(source, out)
    assert not leaks(out)
    assert "LICENSE, which links out" in "".join(report.left_behind)
    assert (out / "tokenizer.json").is_file()


@pytest.mark.parametrize("option", ["base", "tokenizer", "lora"])
def test_nor_one_out_of_what_an_option_names(option, saved, llama, secret, tmp_path, out):
    weightferry.convert(llama, run := tmp_path / "run", "megatron")
    shutil.rmtree(run / "release/tokenizer")
    named = llama
    if option == "lora":
        adapters.train(llama, named := tmp_path / "lora")
        models.save_tokenizer(named)
    spoil(named, secret)
    report = weightferry.convert(run, out, **{option: named})
    assert not leaks(out)
    assert "merges.txt, which links out" in "".join(report.left_behind)
    assert (out / "tokenizer.json").is_file()


@pytest.mark.parametrize(
    ("kind", "folder"), [("megatron", "release/tokenizer"), ("nemo", "context/nemo_tokenizer")]
)
def test_nor_a_linked_folder(kind, folder, saved, tmp_path, out):
    weightferry.convert(saved("llama"), source := tmp_path / "source", kind)
    write(elsewhere := (source / folder).rename(tmp_path / "elsewhere"), {"LICENSE": SECRET})
    (source / folder).symlink_to(elsewhere)
    weightferry.convert(source, out)
    assert not leaks(out)
    assert (out / "tokenizer.json").is_file()


def test_nor_the_tokenizer_that_an_unpacked_nemo_archive_names(secret, tmp_path, out):
    sample = samples.folders("nemo")["nemo1_llama_single_ckpt"]
    with tarfile.open(sample / "checkpoint/model.nemo") as archive:
        archive.extractall(source := tmp_path / "source", filter="data")
    link(model := next(source.glob("*.model")), shutil.copy(next(source.glob("*.model")), tmp_path))
    assert "tokenizer.model" in weightferry.convert(source, out, dry_run=True).side_files
    link(model, secret)
    weightferry.convert(source, out)
    assert not leaks(out)


def test_links_to_real_tokenizer_files_are_followed(llama, tmp_path, out):
    (source := tmp_path / "links").mkdir()
    for file in llama.iterdir():
        (source / file.name).symlink_to(file)
    weightferry.convert(source, out)
    assert models.contents(out).keys() == models.contents(llama).keys()


def test_a_snapshot_follows_links_into_its_own_cache_only(llama, tmp_path, out):
    repository = tmp_path / "hub/models--org--name"
    write(llama, {"LICENSE": "terms"})
    blobs, snapshot = llama.rename(tmp_path / "blobs"), repository / "snapshots/c0ffee"
    snapshot.mkdir(parents=True)
    for blob in blobs.rename(repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    write(tmp_path, {"token": SECRET, "hub/models--org--private/blobs/1": SECRET})
    link(snapshot / "NOTICE", "../../../../token")
    link(snapshot / "USE_POLICY.md", "../../../models--org--private/blobs/1")
    weightferry.convert(snapshot, out)
    assert (out / "LICENSE").read_text() == "terms"
    assert not leaks(out)


def test_every_file_that_a_tokenizer_of_transformers_names_is_known():
    names = set()
    for file in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        for node in ast.parse(file.read_text()).body:
            match node:
                case ast.Assign([ast.Name("VOCAB_FILES_NAMES")], ast.Dict(values=values)):
                    names |= {value.value for value in values if isinstance(value, ast.Constant)}
    assert len(names) > 20
    assert not [name for name in names if not side_files.is_tokenizer_file(name)]


def test_the_modules_of_sentence_transformers_and_further_tokenizers(tmp_path):
    paths = ("", "1_Pooling", "2_Dense", "3_Router", "4_Normalize", "../outside")
    needed = {
        "modules.json": [{"path": path, "type": "custom_st.Module"} for path in paths],
        "custom_st.py": "",
        "config_sentence_transformers.json": {},
        "sentence_bert_config.json": {},
        "1_Pooling/config.json": {},
        "2_Dense/model.safetensors": "",
        "3_Router/router_config.json": {"types": {"query_0_Dense": "Dense"}},
        "3_Router/query_0_Dense/pytorch_model.bin": "",
        "qformer_tokenizer/vocab.txt": "",
        "preprocessor_config.json": {"auto_map": {"AutoImageProcessor": "images.Resize"}},
        "images.py": "",
    }
    private = ("2_Dense/train.log", "eval/config.json", "../outside/config.json")
    write(tmp_path / "model", needed | dict.fromkeys(private, SECRET))
    assert side_files.collect(locate(tmp_path / "model")).keys() == needed.keys()
