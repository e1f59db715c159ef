"""The config from which Megatron-Bridge resumes a run, and the call that starts it."""

from collections.abc import Iterator

from weightferry.dialects.megatron import providers
from weightferry.dialects.megatron.bridge import provided
from weightferry.dialects.megatron.launch import bridge_ranks, command_line, run_arguments
from weightferry.dialects.megatron.launch.command_line import Paths
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
from weightferry.mapping.settings import Values
from weightferry.model import Architecture, Model

_PACKAGE = "megatron.bridge.training"
_CLASSES = {
    "train": "TrainingConfig",
    "optimizer": "OptimizerConfig",
    "scheduler": "SchedulerConfig",
    "rng": "RNGConfig",
    "ddp": "DistributedDataParallelConfig",
    "checkpoint": "CheckpointConfig",
    "logger": "LoggerConfig",
    "tokenizer": "TokenizerConfig",
}


def place_of(name: str) -> str:
    """Where the printed call has the argument of Megatron-LM with this name."""
    section = next(key for key, names in run_arguments.SECTIONS.items() if name in names)
    return f"config.{section}.{name}"


def config(model: Values, run: Values) -> Values:
    """All of run_config.yaml, from its `model` section and the run's arguments."""
    sections = {name: Values() for name in ("model", *_CLASSES)}
    for section in sections.keys() & run_arguments.SECTIONS.keys():
        names = run_arguments.SECTIONS[section]
        known = (n for n in names if n not in run_arguments.ONLY_IN_SCRIPTS)
        sections[section] = {name: run[name] for name in known if run.get(name) is not None}
    model = _with_fields(model, sections.pop("model"))
    inner = model.get("transformer", model)
    precision = {name: inner[name] for name in ("bf16", "fp16", "params_dtype")}
    decays = dict.fromkeys(("start_weight_decay", "end_weight_decay"), run["weight_decay"])
    distributed = {"use_distributed_optimizer": True}
    override = {"override_opt_param_scheduler": run["override_opt_param_scheduler"]}

    sections["train"] |= {"micro_batch_size": run.get("micro_batch_size") or 1}
    sections["optimizer"] |= precision | distributed
    sections["scheduler"] = decays | sections["scheduler"] | override
    sections["ddp"] = distributed | {"grad_reduce_in_fp32": True}
    sections["checkpoint"] = {"save_optim": True, "save_rng": False, "fully_parallel_save": True}
    sections["tokenizer"] = {"tokenizer_type": "NullTokenizer", "vocab_size": model["vocab_size"]}
    return {
        "_target_": f"{_PACKAGE}.config.ConfigContainer",
        "model": model,
        "dataset": None,
        **{
            name: {"_target_": f"{_PACKAGE}.config.{_CLASSES[name]}", **values}
            for name, values in sections.items()
        },
    }


def _with_fields(model: Values, fields: Values) -> Values:
    """Newer classes keep the fields of megatron-core in an inner config."""
    if "transformer" not in model:
        return model | fields
    outer = {name: v for name, v in fields.items() if name in run_arguments.ONLY_IN_BRIDGE}
    inner = {name: v for name, v in fields.items() if name not in outer}
    return model | outer | {"transformer": model["transformer"] | inner}


def call(model: Model, layout: Layout, run: Values, paths: Paths) -> str:
    """Python statements, in which `data` is the user's config of the dataset."""
    a = model.architecture
    length = run.get("seq_length") or "data.seq_length"
    of_model = _layout_fields(model, layout) | {"vocab_size": run["padded_vocab_size"]}
    tokenizer = command_line.tokenizer_arguments(model.files, paths.tokenizer)
    counting = _counting_samples(run["override_ckpt_iteration"])
    statements = [
        f"from {_PACKAGE}.config import ConfigContainer",
        f"from {_PACKAGE}.pretrain import pretrain",
        *([] if a.num_labels else [f"from {_step_module(model)} import forward_step"]),
        f"config = ConfigContainer.from_yaml({f'{paths.weights}/{RUN_CONFIG}'!r})",
        f"config.checkpoint.load = {paths.run!r}",
        "config.checkpoint.save_rng = True",
        *(f"config.tokenizer.{name} = {value!r}" for name, value in tokenizer.items()),
        *(f"config.model.{name} = {value!r}" for name, value in of_model.items()),
        f"config.model.seq_length = {length}",
        *_hooks(model, layout),
        "config.dataset = data",
        *counting,
        f"pretrain(config, forward_step{', callbacks' * bool(counting)})",
    ]
    return "; ".join(statements)


def _step_module(model: Model) -> str:
    provider = providers.for_torch_dist(model)
    return f"{_PACKAGE}.{'vlm' if provider and provider.tower else 'gpt'}_step"


def _layout_fields(model: Model, layout: Layout) -> Values:
    a, provider = model.architecture, providers.for_torch_dist(model)
    sizes = {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vp,
        "expert_model_parallel_size": layout.ep,
    }
    fields: Values = {name: size for name, size in sizes.items() if size > 1}
    ends = bridge_ranks.end_stages(layout)
    if provider and any(ends.values()):
        ends |= provided.stages(provider, a, layout)
    fields |= {name: value for name, value in ends.items() if value}
    if layout.needs_sequence_parallel(a):
        fields |= {"expert_tensor_parallel_size": layout.etp, "sequence_parallel": True}
    return fields


def has_unused_head(a: Architecture, layout: Layout) -> bool:
    """Whether the last stage builds a head although it computes with its copy of the embedding.

    No checkpoint has that head, so the optimizer's state loads only if it is frozen.
    """
    return bool(layout.pp > 1 and a.tie_word_embeddings and a.num_nextn_predict_layers)


def _hooks(model: Model, layout: Layout) -> Iterator[str]:
    """What the call that loads only the weights does to the model, done as it is built."""
    a, provider = model.architecture, providers.for_torch_dist(model)
    changes = [provider.after_loading(a)] if provider else []
    if a.num_labels:
        yield "from megatron.bridge.models.common.heads import LinearForLastLayer"
        head = f"LinearForLastLayer({a.hidden_size}, {a.num_labels}, False, bias={a.score_bias})"
        changes.append(f"model[-1].post_process and model[-1].add_module('output_layer', {head})")
    if has_unused_head(a, layout):
        named = "for name, p in model[-1].named_parameters()"
        changes.append(f"[p.requires_grad_(False) {named} if name.endswith('output_layer.weight')]")
    adding = "pre_wrap_hooks.append" if provider and provider.nesting else "register_pre_wrap_hook"
    for change in filter(None, changes):
        yield f"config.model.{adding}(lambda model: ({change}, model)[1])"


def _counting_samples(steps: int | None) -> list[str]:
    """Without a batch size we saved one sample for each step, so the call counts them again."""
    if not steps:
        return []
    samples = f"{steps} * config.train.global_batch_size"
    return [
        f"from {_PACKAGE}.callbacks import CallbackManager",
        "callbacks = CallbackManager()",
        "callbacks.register('on_data_init_start', lambda run: ("
        f"setattr(run.state.train_state, 'consumed_train_samples', {samples}), "
        f"run.scheduler.step({samples} - {steps})))",
    ]
