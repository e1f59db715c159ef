import functools
import os
import shutil

import hypothesis
import pytest
import torch
import transformers
from judges import NEMO_PYTHON, Judge
from support import models

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A shared folder with the model of a recipe. Tests that edit one use `llama` or `copy_of`."""
    return functools.cache(lambda recipe: models.save(tmp_path_factory.mktemp(recipe), recipe))


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda recipe: shutil.copytree(saved(recipe), tmp_path / recipe)


@pytest.fixture
def llama(copy_of):
    return copy_of("llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def _judge(*arguments, **options):
    @pytest.fixture(scope="session")
    def fixture():
        with Judge(*arguments, **options) as judge:
            yield judge

    return fixture


megatron = _judge("megatron_lm", "engine")
megatron_local = _judge("megatron_lm")
bridge = _judge("bridge")
bridge_engine = _judge("bridge_engine")
nemo = _judge("nemo_2", python=os.environ.get("WEIGHTFERRY_NEMO_PYTHON", NEMO_PYTHON))
transformers_4 = _judge("transformers_4", python=NEMO_PYTHON)
