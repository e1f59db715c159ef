"""A Cerebras run goes to another release with its optimizer, schedulers, data loader and params."""

import shlex
import shutil

import numpy as np
import pytest
import yaml
from support import files, samples

import weightferry
from weightferry import RefusedError, convert, diff
from weightferry.containers import trees
from weightferry.containers.pickling import Global, dumps
from weightferry.containers.unpickling import unpickle
from weightferry.dialects.cerebras import upgrading
from weightferry.dialects.cerebras.releases import Release
from weightferry.formats.cerebras import hdf5_state, mdl
from weightferry.storage import locate
from weightferry.tensors import Tensor

FLAT = {
    "model": {"precision_opt_level": 2},
    "optimizer": {
        "optimizer_type": "AdamW",
        "beta1": 0.9,
        "beta2": 0.95,
        "weight_decay_rate": 0.1,
        "learning_rate": [
            {"scheduler": "Linear", "initial_learning_rate": 0, "end_learning_rate": 1, "steps": 5},
            {"scheduler": "CosineDecay", "learning_rate": 1, "decay_steps": 9, "alpha": 0.1},
        ],
    },
    "runconfig": {"save_losses": True, "keep_checkpoint_max": 3, "use_cs_grad_accum": False},
    "train_input": {"batch_size": 8},
    "csconfig": {},
}


@pytest.fixture
def run():
    return samples.folders("cerebras")["cs210_train"] / "checkpoint"


def sections(folder):
    (file,) = folder.glob("*.mdl")
    state = mdl.read_state(locate(file))
    del state["model"]
    plain = lambda _, leaf: leaf.read().tolist() if isinstance(leaf, Tensor) else leaf  # noqa: E731
    return trees.mapped(state, plain, "")


def params(folder):
    return yaml.safe_load((folder / "params.yaml").read_text())


@pytest.mark.parametrize("release", ["cs-2.3", "cs-2.10"])
def test_every_section_is_kept(release, run, out):
    report = convert(run, out, release, verify=True)
    assert not report.left_behind
    assert sections(out) == sections(run)
    assert sections(out)["dataloader"]["samples_streamed"] == 4
    ours, theirs = params(out)["trainer"], params(run)["trainer"]
    assert ours["init"].pop("model").items() <= theirs["init"].pop("model").items()
    assert ours == theirs
    assert diff(run, out, training_state=True).same


def test_the_weights_alone(run, out):
    report = convert(run, out, "cerebras", training_state=False)
    assert "optimizer state" in report.left_behind
    assert weightferry.open(out).training_state is None


def test_the_moments_follow_their_weights_to_other_names(run, out):
    state = weightferry.open(run).training_state
    assert (state.step, state.settings.schedule.style) == (2, "cosine")
    stored = mdl.read_state(locate(run / "checkpoint_2.mdl"))["optimizer"]["state"]
    moments = state.slots["exp_avg"]
    assert np.array_equal(
        moments["model.norm.weight"].numpy(), stored[1]["exp_avg"].read().view("f4")
    )
    # RoPE's rows are stored in pairs there, and in two halves here.
    query = stored[2]["exp_avg"].read().view("f4").reshape(4, 4, 2, 32).swapaxes(1, 2)
    assert np.array_equal(
        moments["model.layers.0.self_attn.q_proj.weight"].numpy(), query.reshape(32, 32)
    )
    convert(run, out, "megatron", training_state=True, verify=True)
    assert diff(run, out, training_state=True).same


def test_flat_params_are_upgraded_release_by_release():
    written = {"model": {"hidden_size": 4}}
    run = {"keep_checkpoint_max": 3, "use_cs_grad_accum": False, "precision_opt_level": 2}
    assert upgrading.upgraded(FLAT, written, Release(2, 0)) == FLAT | written | {"runconfig": run}
    assert upgrading.upgraded(FLAT, written, Release(2, 5)) == {
        "model": {"hidden_size": 4},
        "optimizer": {
            "optimizer_type": "AdamW",
            "betas": [0.9, 0.95],
            "weight_decay": 0.1,
            "learning_rate": [
                {"scheduler": "Linear", "initial_learning_rate": 0, "end_learning_rate": 1}
                | {"total_iters": 5},
                {"scheduler": "CosineDecay", "initial_learning_rate": 1, "total_iters": 9},
            ],
        },
        "runconfig": {"max_checkpoints": 3, "precision_opt_level": 2},
        "train_input": {"batch_size": 8, "micro_batch_size": None},
    }


def test_what_would_not_go_on_is_refused(run, tmp_path, out):
    with pytest.raises(RefusedError, match=r"trainer section.*--no-training-state"):
        convert(run, out, "cs-2.2")
    sparse = shutil.copytree(run, tmp_path / "sparse")
    (document := params(sparse))["trainer"]["init"]["sparsity"] = {"sparsity": 0.5}
    (sparse / "params.yaml").write_text(yaml.safe_dump(document))
    with pytest.raises(RefusedError, match=r"sparse.*--no-training-state"):
        convert(sparse, out, "cerebras")
    assert not out.exists()


def as_flat_run(run, folder, model=(), **others):
    """The sample as a release without the trainer would have saved it."""
    state = mdl.read_state(locate(run / "checkpoint_2.mdl"))
    del state["schedulers"]
    section = params(run)["trainer"]["init"]["model"] | dict(model)
    del section["name"]
    state |= others.pop("sections", {})
    files.write([hdf5_state.lay_out("run.mdl", state, {}, Release(2, 0))], folder)
    document = {"model": section, "optimizer": {"optimizer_type": "AdamW"}, **others}
    (folder / "params.yaml").write_text(yaml.safe_dump(document))
    return folder


@pytest.mark.parametrize("release", ["cs-2.3", "cs-2.4", "cs-2.10"])
def test_a_flat_run_keeps_its_precision(release, run, tmp_path, out):
    source = as_flat_run(run, tmp_path / "flat", {"mixed_precision": True, "use_bfloat16": False})
    assert not convert(source, out, release, source_format="cs-2.3").left_behind
    model = params(out)["model"]
    assert (model["mixed_precision"], model["fp16_type"]) == (True, "float16")
    assert "use_bfloat16" not in model


def test_precision_moves_from_the_model_to_its_trainer():
    source = {"trainer": {"init": {"model": {"mixed_precision": True, "fp16_type": "cbfloat16"}}}}
    assert upgrading.upgraded(source, {"model": {}}, Release(2, 5))["trainer"]["init"] == {
        "model": {},
        "precision": {"enabled": True, "fp16_type": "cbfloat16"},
    }


def test_precision_moves_back_for_release_2_3():
    init = {"model": {"name": "llama"}, "precision": {"fp16_type": "float16"}}
    older = upgrading.upgraded({"trainer": {"init": init}}, {"model": {}}, Release(2, 3))
    assert older["trainer"]["init"]["model"] == {"mixed_precision": True, "fp16_type": "float16"}


def test_runconfig_has_only_what_the_release_takes():
    old = {"show_debug_metrics": False, "is_pretrained_checkpoint": True, "max_steps": 9}
    source = {"model": {}, "runconfig": old | {"use_cstorch_optimizer_step": True}}
    assert upgrading.upgraded(source, {"model": {}}, Release(2, 3))["runconfig"] == {
        "max_steps": 9,
    }


def test_the_scheduler_of_release_1_9_catches_up_with_the_step(run, tmp_path, out):
    phases = [{"last_epoch": 0}, {"last_epoch": 0}]
    scheduler = {"last_epoch": 0, "_milestones": [5], "_schedulers": phases}
    source = as_flat_run(
        run, tmp_path / "old", sections={"global_step": 7, "lr_scheduler": scheduler}
    )
    convert(
        source, out, "cs-2.5", source_format="cs-1.9", set={"norm_type": "rmsnorm"}, verify=True
    )
    assert sections(out)["lr_scheduler"] == scheduler | {
        "last_epoch": 7,
        "_schedulers": [{"last_epoch": 7}, {"last_epoch": 2}],
    }


def test_a_release_that_would_restart_the_schedule_is_refused(run, tmp_path, out):
    source = as_flat_run(run, tmp_path / "flat", sections={"schedulers": [{"last_epoch": 2}]})
    with pytest.raises(RefusedError, match=r"schedulers.*--no-training-state"):
        convert(source, out, "cs-2.2")


@pytest.mark.parametrize(
    ("release", "program"), [("cs-2.4", "python run.py"), ("cs-2.5", "cszoo fit")]
)
def test_the_report_gives_the_command_that_resumes(release, program, run, tmp_path):
    out = tmp_path / "my run"
    command = convert(run, out, release).how_to_load
    assert command.startswith(program)
    assert shlex.split(command)[-3:] == [
        f"{out}/params.yaml",
        "--checkpoint_path",
        f"{out}/model.mdl",
    ]


def test_mup_initializers_are_shrunk_once(tmp_path):
    model = {"hidden_size": 64, "num_heads": 4, "num_hidden_layers": 2, "output_logits_scale": 0.25}
    shrunk = {"initializer": {"std": 0.04}, "output_layer_initializer": {"std": 0.02, "a": -0.04}}
    optimizer = {"adjust_learning_rate": {"decoder_kernel": 0.25}}
    (file := tmp_path / "p.yaml").write_text(
        yaml.safe_dump({"model": model | shrunk, "optimizer": optimizer})
    )
    file.write_text(weightferry.convert_config(file, "cs-2.5", source_format="cs-2.2").text)
    newer = yaml.safe_load(file.read_text())["model"]
    assert newer["initializer"] == {"std": 0.08}
    assert newer["output_layer_initializer"] == {"std": 0.08, "a": -0.16}
    older = weightferry.convert_config(file, "cs-2.2", source_format="cs-2.5").text
    assert shrunk.items() <= yaml.safe_load(older)["model"].items()


def test_the_weights_are_put_in_order_without_a_search():
    class Name(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            return str.__eq__(self, other)

    order = [Name(f"layers.{number}.weight") for number in range(500)]
    weights = dict.fromkeys(map(str, reversed(order)))
    ordered = mdl.Run({}, order).in_order(weights)
    assert Name.comparisons <= 2 * len(order)
    assert list(ordered) == order


def test_the_ordered_dict_in_the_tree_of_a_run_up_to_release_2_4():
    spec = trees.pickled_spec({"model": {"weight": None}})
    spec.state["children_specs"][0].state["type"] = Global("collections", "OrderedDict")
    loaded = unpickle(dumps(spec), "the test's file")
    assert trees.from_pickled_spec(loaded) == {"model": {"weight": None}}


def with_groups(run, folder, *groups):
    optimizer = mdl.read_state(locate(run / "checkpoint_2.mdl"))["optimizer"]
    (first,) = optimizer["param_groups"]
    optimizer["param_groups"] = [first | group for group in groups]
    return as_flat_run(run, folder, sections={"optimizer": optimizer})


def test_rms_norms_leave_the_group_that_decays_in_release_2_8(run, tmp_path, out):
    def members(folder):
        return [group["params"] for group in sections(folder)["optimizer"]["param_groups"]]

    everything, norms = list(range(21)), [1, 6, 7, 15, 16]
    source = with_groups(run, tmp_path / "old", {}, {"params": [], "weight_decay": 0.0})
    options = {"source_format": "cs-2.3", "verify": True}
    assert not convert(source, tmp_path / "before", "cs-2.7", **options).warnings
    assert members(tmp_path / "before") == [everything, []]
    assert "weight decay" in convert(source, out, "cs-2.8", **options).warnings[0]
    assert members(out) == [[number for number in everything if number not in norms], norms]
    assert diff(run, out, training_state=True).same
    convert(out, tmp_path / "back", "cs-2.5")
    assert members(tmp_path / "back") == [everything, []]


def test_groups_of_the_runs_own_cannot_be_regrouped(run, tmp_path, out):
    groups = {"params": [0, 1]}, {"params": list(range(2, 21))}
    with pytest.raises(RefusedError, match=r"RMS norms.*--no-training-state"):
        convert(with_groups(run, tmp_path / "old", *groups), out, "cs-2.8", source_format="cs-2.3")


def test_a_key_that_the_data_loader_never_read_is_dropped_where_it_is_rejected():
    loader, synthetic = ({"data_processor": n} for n in ("GptHDF5MapDataProcessor", "Synthetic"))
    count = {"num_examples": 10}
    source = {"model": {}, "train_input": loader | count, "eval_input": synthetic | count}
    assert upgrading.upgraded(source, {"model": {}}, Release(2, 3)) == source
    newer = upgrading.upgraded(source, {"model": {}}, Release(2, 4))
    assert newer == source | {"train_input": loader}


def test_a_fine_tuning_run_loads_its_own_optimizer():
    callbacks = [{"LoadCheckpointStates": {"load_checkpoint_states": "model"}}, {"CheckLoss": {}}]
    source = {"trainer": {"init": {"model": {}, "callbacks": callbacks}}}
    upgraded = upgrading.upgraded(source, {"model": {}}, Release(2, 5))
    assert upgraded["trainer"]["init"]["callbacks"] == [{"CheckLoss": {}}]


def test_a_run_is_not_given_the_params_of_another_run_beside_it(run, tmp_path, out):
    source = shutil.copytree(run, tmp_path / "run")
    (other := params(source))["trainer"]["init"]["optimizer"]["AdamW"]["weight_decay"] = 0.5
    (source / "another.yaml").write_text(yaml.safe_dump(other))
    with pytest.raises(RefusedError, match=r"another\.yaml and .*params\.yaml"):
        convert(source, out, "cerebras")
    convert(source, tmp_path / "weights", "cerebras", training_state=False)
    convert(source, out, "cerebras", config=source / "params.yaml")
    optimizer = params(out)["trainer"]["init"]["optimizer"]
    assert optimizer == params(run)["trainer"]["init"]["optimizer"]


def test_a_date_in_the_params_is_kept(run, tmp_path, out):
    file = shutil.copytree(run, tmp_path / "run") / "params.yaml"
    file.write_text(file.read_text().replace("./model_dir", "2024-05-01"))
    convert(file.parent, out, "cerebras")
    assert params(out)["trainer"]["init"]["model_dir"] == "2024-05-01"
