"""NeMo 2 adds an adapter to a model, saves it as a fine-tuning run does, and runs the two."""

from judges import serving  # isort: skip
from judges import nemo_2  # isort: skip

from pathlib import Path

from lightning.pytorch.trainer.states import TrainerFn
from nemo import lightning
from nemo.collections import llm
from nemo.lightning import io

from judges import adapting


def adapt(base, destination, ids, kind="LoRA", **settings):
    peft = getattr(llm.peft, kind)(**settings)
    model = io.load_context(base, subpath="model")
    model.model_transform = peft
    model.__io__.model_transform = peft.__io__
    model.config.use_cpu_initialization = True
    strategy = lightning.MegatronStrategy(
        ddp="pytorch", setup_optimizers=False, ckpt_async_save=False
    )
    trainer = lightning.Trainer(devices=1, accelerator="cpu", strategy=strategy, callbacks=[peft])
    strategy.connect(model)
    strategy.setup_environment()
    model.configure_model()
    peft.setup(trainer, model, "test")
    trainer.state.fn = TrainerFn.TESTING
    strategy.restore_config = lightning.RestoreConfig(path=base)
    strategy.setup(trainer)
    model.trainer = trainer
    peft.apply_transform(trainer)
    adapting.randomise_adapters(model)
    trainer.save_checkpoint(Path(destination), weights_only=True)
    io.TrainerContext.from_trainer(trainer).io_dump(
        Path(destination, "context"), yaml_attrs=["model"]
    )
    return adapting.logits(nemo_2._in_float32(model), ids)


serving.serve(adapt)
