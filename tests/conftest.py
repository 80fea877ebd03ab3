import pytest
import torch

# Test processes run side by side, and spinning threads would slow them all.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    """Let `cli.main` run here, in a temporary directory, without `process.configure`."""
    monkeypatch.setattr("tdtorch.studies.process.configure", lambda video: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_figures(monkeypatch):
    """Skip drawing, which takes most of a small study's time."""
    for name in ("draw_curves", "draw_differences"):
        monkeypatch.setattr(f"tdtorch.studies.reporting.figures.{name}", lambda *_, **__: None)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Fit a module under a quiet Trainer in a temporary directory, and return the Trainer."""
    from lightning.pytorch import Trainer

    monkeypatch.chdir(tmp_path)

    def fit_module(module, ckpt_path=None, **options):
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        trainer = Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **options})
        trainer.fit(module, ckpt_path=ckpt_path, weights_only=True)
        return trainer

    return fit_module
