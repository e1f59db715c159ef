"""Changes each field of each block, and holds every dialect to carrying or refusing the change.

The cases come from the blocks' own types, so a new field or block is tested without a new test.
"""

import ast
import contextlib
import dataclasses
import itertools
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from weightferry import RefusedError, formats, pipeline
from weightferry.dialects.hf.config import choose_family
from weightferry.dialects.hf.families import by_model_type
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron.blocks import RULES
from weightferry.dialects.megatron.sharding import ShardedRule
from weightferry.findings import Findings
from weightferry.model import Architecture, Model
from weightferry.model.architecture import FEATURES, TYPES
from weightferry.model.blocks import KINDS
from weightferry.model.compare import real_differences
from weightferry.model.edits import edits, losses
from weightferry.pipeline.fit import fit
from weightferry.pipeline.target import Target
from weightferry.storage import locate
from weightferry.tensors import DType, Zeros
from weightferry.tensors.in_memory import InMemory

LLAMA = Architecture(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=4,
    head_dim=8,
    norm_eps=1e-6,
    max_position_embeddings=64,
)
TARGETS = ["hf", "megatron", "megatron-torch", "megatron-legacy", "nemo", "cerebras"]

_BY_SEVERAL_FEATURES = {
    "AveragedPredictionInput": {"hyper_connections": True, "num_nextn_predict_layers": 1},
    "NgramEmbeddings": {"ngram_layers": (0,), "ngram_eos_token_id": 2, "ple_embed_dim": 48}
    | {"ngram_vocab_size_base": 30},
}


def values_of(kind):
    """A few values of a type that msgspec describes."""
    match kind:
        case inspect.Metadata():
            return values_of(kind.type)
        case inspect.UnionType():
            return [value for each in kind.types for value in values_of(each)]
        case inspect.BoolType():
            return [True, False]
        case inspect.IntType():
            return [n for n in (4, 2, 8, 16, 1) if n <= (kind.le or n)]
        case inspect.FloatType():
            return [0.5, 0.25]
        case inspect.StrType():
            return ["other"]
        case inspect.LiteralType():
            return list(kind.values)
        case inspect.VarTupleType():
            return [(1,), (1, 1, 2), (2, 2, 2, 2)]
        case inspect.TupleType():
            return [tuple(values_of(item)[0] for item in kind.item_types), (1, 1, 2)]
        case inspect.StructType() | inspect.DataclassType() | inspect.NamedTupleType():
            required = {f.name: values_of(f.type)[0] for f in kind.fields if f.required}
            return [kind.cls(**required)]
    return [None]


def candidates(feature):
    return values_of(inspect.type_info(TYPES[feature]))


def with_block(kind):
    """Llama, with enough set to give it a block of this kind."""
    if kind in LLAMA.kinds:
        return LLAMA
    own = [name for name in kind.defaults() if name in FEATURES and not getattr(LLAMA, name)]
    required = [name for name in own if kind.defaults()[name] is msgspec.NODEFAULT]
    counts = [name for name in own if type(getattr(LLAMA, name)) is int]
    for given, name in itertools.product((required, required + counts), kind.placed_by):
        for value in candidates(name):
            with contextlib.suppress(ValueError):
                found = LLAMA.replace(**{name: value} | {n: candidates(n)[0] for n in given})
                if kind in found.kinds:
                    return found
    if kind.__name__ in _BY_SEVERAL_FEATURES:
        return LLAMA.replace(**_BY_SEVERAL_FEATURES[kind.__name__])
    raise AssertionError(f"No single feature in placed_by gives Llama a {kind.__name__}.")


def changes(base, feature):
    for value in candidates(feature):
        if value != getattr(base, feature):
            with contextlib.suppress(ValueError):
                yield base.replace(**{feature: value})


def _cases():
    seen = set()
    for kind in KINDS:
        for name in (*kind.placed_by, *kind.defaults(), *kind.layer_lists):
            if name in FEATURES and name not in seen:
                seen.add(name)
                yield pytest.param(kind, name, id=f"{kind.__name__}.{name}")


CASES = list(_cases())


def hollow(architecture):
    weights = {w: Zeros(shape, DType.float32) for w, shape in architecture.shapes().items()}
    return Model(architecture, weights, {"tokenizer_config.json": InMemory(b"{}")})  # for NeMo


def test_the_cases_cover_every_feature():
    of_no_block = {"num_hidden_layers", "mixer_only_layers", "feed_forward_only_layers"}
    assert {case.values[1] for case in CASES} | of_no_block == set(FEATURES)


def in_effect(architecture, length):
    return [(layer, block.in_effect(length)) for layer, block in architecture.blocks]


@pytest.mark.parametrize(("kind", "feature"), CASES)
def test_a_change_counts_unless_its_block_says_that_it_has_no_effect(kind, feature):
    base = with_block(kind)
    for changed in changes(base, feature):
        length = min(base.max_position_embeddings, changed.max_position_embeddings)
        matters = in_effect(base, length) != in_effect(changed, length)
        assert real_differences(base, changed) == [feature] * matters


def written_and_read(architecture, to, folder):
    """The architecture in the files of a target, without weightferry.json. Weights are holes."""
    target, findings = Target.of(to, {}), Findings()
    state = target.format.dialect.write(fit(hollow(architecture), None, target, findings), findings)
    findings.stop_if_refused()
    for file in target.format.lay_out(state).files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / file.name).open("wb") as stream:
            stream.truncate(file.size)
            for offset, content in ((extent.offset, extent.content) for extent in file.extents):
                stream.seek(offset)
                if not isinstance(content, bytes):
                    content = content.read().tobytes() if file.name.endswith(".json") else b""
                stream.write(content)
    source = target.format.read(locate(folder), ReadOptions(), findings)
    return source.dialect.read(source.state, ReadOptions(), findings).architecture


@pytest.mark.parametrize(("kind", "feature"), CASES)
def test_every_dialect_carries_or_refuses_a_changed_field(kind, feature, tmp_path):
    base = with_block(kind)
    real = (each for each in changes(base, feature) if real_differences(base, each))
    for ours, to in itertools.product(itertools.islice(real, 1), TARGETS):
        with contextlib.suppress(RefusedError):
            read = written_and_read(ours, to, tmp_path / to)
            assert not losses(ours, read), to
            carried = getattr(read, feature) == getattr(ours, feature)
            shortened = read.max_position_embeddings < ours.max_position_embeddings
            assert carried or shortened or edits(ours, read) or real_differences(read, base), to


def test_every_megatron_rule_states_its_sharding():
    assert all(isinstance(rule, ShardedRule) for rule in RULES)
    with pytest.raises(TypeError, match="tp"):
        ShardedRule("decoder.new.*", "new")


def test_a_new_family_changes_no_other_models_export(monkeypatch):
    twin = dataclasses.replace(by_model_type()["llama"], model_type="aaa")
    monkeypatch.setitem(by_model_type(), "aaa", twin)
    assert choose_family(hollow(LLAMA), None)[0].model_type == "llama"
    assert choose_family(hollow(LLAMA), "aaa")[0] is twin


def test_no_stage_of_the_pipeline_tests_the_name_of_a_format():
    names = {entry.name for entry in formats.ENTRIES}
    for file in Path(pipeline.__file__).parent.rglob("*.py"):
        constants = (
            n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.Constant)
        )
        assert not names & {constant.value for constant in constants}, file
