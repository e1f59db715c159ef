import functools
import os
import shutil
import sys

import hypothesis
import pytest
from judges import NEMO_PYTHON, Judge

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


class _SkipFrameworks:
    """Skips a test, or a whole file, when it imports a framework. So no list can go stale."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("torch", "transformers", "ray"):
            pytest.skip(f"needs {name}", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip tests that need a framework")


def pytest_configure(config):
    if config.getoption("quick"):
        sys.meta_path.insert(0, _SkipFrameworks)
        return
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A shared folder with the model of a recipe. Tests that edit one use `llama` or `copy_of`."""
    from support import models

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
    def fixture(request):
        if request.config.getoption("quick"):
            pytest.skip("needs a framework")
        with Judge(*arguments, **options) as judge:
            yield judge

    return fixture


megatron = _judge("megatron_lm", "engine")
megatron_local = _judge("megatron_lm")
bridge = _judge("bridge")
bridge_engine = _judge("bridge_engine")
nemo = _judge("nemo_2", python=os.environ.get("WEIGHTFERRY_NEMO_PYTHON", NEMO_PYTHON))
transformers_4 = _judge("transformers_4", python=NEMO_PYTHON)
