from urllib.error import URLError

import numpy as np
import pytest
import torch

from tests.training.support import train


@pytest.fixture(autouse=True, scope="package")
def isolated(tmp_path_factory):
    """A cache of its own, no download, and float32 whatever the processor."""

    def offline(*_, **__):
        raise URLError("no network in tests")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTVP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(torch.hub, "load_state_dict_from_url", offline)
        patch.setattr("fastvp.runtime.precision.cpu_multiplies_bfloat16", lambda: False)
        yield


@pytest.fixture(scope="package")
def footage(tmp_path_factory):
    """100 frames of drifting waves. Training on them needs neither PyAV nor scikit-image."""
    for package in ("tensorboard", "yaml", "fastvp.data"):
        pytest.importorskip(package)
    t, y, x, c = np.ogrid[:100, :32, :32, :3]
    waves = np.sin((x + t) / (3 + c)) * np.cos((y - t / 2) / 5)
    path = tmp_path_factory.mktemp("footage") / "waves.npy"
    np.save(path, (128 + 100 * waves).astype(np.uint8))
    return path


@pytest.fixture(scope="package")
def run(isolated, footage, tmp_path_factory):
    """A finished run. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    train(footage, folder)
    return folder


@pytest.fixture(scope="package")
def alexnet(tmp_path_factory):
    """Seeded weights under the names of torchvision's AlexNet."""
    pytest.importorskip("lpips")
    generator = torch.Generator().manual_seed(0)
    shapes = {0: (64, 3, 11), 3: (192, 64, 5), 6: (384, 192, 3), 8: (256, 384, 3), 10: (256, 256, 3)}
    state = {}
    for layer, shape in shapes.items():
        state[f"features.{layer}.weight"] = torch.randn(*shape, shape[-1], generator=generator) / 30
        state[f"features.{layer}.bias"] = torch.randn(shape[0], generator=generator) / 30
    path = tmp_path_factory.mktemp("weights") / "alexnet.pth"
    torch.save(state, path)
    return path


@pytest.fixture(autouse=True)
def no_input_is_tiny():
    """Dispatch keeps its thresholds here: runs are compared, bit for bit, with those of other processes."""
