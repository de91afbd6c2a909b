"""What is saved is what comes back, or it is refused."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

import fastvp
from tests.models.checkpoint.test_files import assert_same, frames_for, mmvp, siam


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def put(name, value):
    def change(model):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value)

    return change


def subclass(**members):
    return lambda model: setattr(model, "__class__", type("Mine", (type(model),), members))


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (siam, subclass(predict=lambda self, x: x), "it is a Mine, which overrides predict"),
        (mmvp, subclass(multiple=64), "overrides multiple"),
        (mmvp, put("forward", abs), "it has its own forward"),
        (mmvp, put("decoder.head._conv_forward", abs), "decoder.head has its own _conv_forward"),
        (mmvp, put("encoder.stem.padding_mode", "circular"), "stem has padding_mode='circular', not 'zeros'"),
        (mmvp, put("encoder.rrdbs.0.blocks.1.scale", 1.0), "blocks.1 has scale=1.0"),
        (mmvp, put("predictor.pre1.norm.eps", 0.1), "predictor.pre1.norm has eps=0.1"),
        (mmvp, lambda m: m.filters[0].append(nn.Tanh()), "filters.0 holds the layers 0, 1, 2, 3"),
        (mmvp, lambda m: m.decoder.register_forward_hook(print), "decoder has hooks"),
        (siam, lambda m: m.register_forward_pre_hook(print), "it has hooks"),
        (siam, put("encoder.0.norm", nn.GroupNorm(4, 8)), "num_groups=4"),
        (siam, put("encoder.0.norm", nn.InstanceNorm2d(8, affine=True)), "InstanceNorm2d, not a GroupNorm"),
        (siam, lambda m: prune.l1_unstructured(m.readout, "weight", 0.5), "readout.weight is missing"),
        (siam, lambda m: parametrizations.weight_norm(m.readout), "readout.weight is missing"),
    ],
)
def test_an_edit_is_refused_by_name(make, change, message, path):
    change(model := make())
    with pytest.raises(ValueError, match=f"would not come back as it is: .*{message}"):
        fastvp.save(model, path)
    assert not path.exists()


@pytest.mark.parametrize(
    "change",
    [
        subclass(describe=lambda self: "mine"),
        put("note", "second try"),
        put("filters.0.0.norm.momentum", 0.5),
        lambda m: m.decoder.register_full_backward_hook(print),
        lambda m: m.requires_grad_(False).to(memory_format=torch.contiguous_format),
        lambda m: m.encoder.compile(backend="eager"),
        nn.SyncBatchNorm.convert_sync_batchnorm,
        fastvp.patch,
    ],
)
def test_what_leaves_the_prediction_alone_is_saved(change, path):
    model = mmvp()
    change(changed := copy.deepcopy(model))
    fastvp.save(changed, path)
    assert_same(fastvp.load(path), model)


def test_the_training_size_comes_back(path):
    fastvp.save(model := mmvp(), path)
    assert fastvp.load(path).training_size is None
    model.training_size = (48, 64)
    fastvp.save(AveragedModel(model), path)
    assert fastvp.load(path).training_size == (48, 64)
    model.training_size = 48
    with pytest.raises(ValueError, match="training_size must be"):
        fastvp.save(model, path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-64] + bytes(64),
        lambda data: data.replace(b'offset\\": 0.5', b'offset\\": 0.4'),
        lambda data: data.replace(b'version\\": 2', b'version\\": 1'),
        lambda data: data.replace(b"sha256", b"sha257"),
    ],
)
def test_damage_is_noticed(damage, path):
    fastvp.save(mmvp(), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        fastvp.load(path)


@pytest.mark.parametrize("make", [mmvp, siam])
def test_a_bare_state_dict_opens_with_its_config(make, tmp_path):
    model, path = make(), tmp_path / "weights.pt"
    wrapped = AveragedModel(model)
    torch.save(
        {name.replace("decoder.", "decoder._orig_mod."): x for name, x in wrapped.state_dict().items()}, path
    )
    with pytest.raises(ValueError, match="config=PRESET"):
        fastvp.load(path)
    assert_same(fastvp.load(path, config=model.config), model)


@pytest.mark.parametrize("make", [mmvp, siam, fastvp.MMVP])
def test_the_hub_mixin_round_trips_a_local_folder(make, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    stock = make()

    class Shared(type(stock), hub.PyTorchModelHubMixin):
        pass

    model = (Shared() if make is fastvp.MMVP else Shared(stock.config)).eval()
    model.save_pretrained(tmp_path)
    assert_same(Shared.from_pretrained(tmp_path, local_files_only=True), model)
    frames = frames_for(model)
    torch.testing.assert_close(fastvp.load(tmp_path)(frames), model(frames))
    save_file(model.state_dict(), tmp_path / "model.safetensors")  # as the mixin alone would write it
    torch.testing.assert_close(fastvp.load(tmp_path)(frames), model(frames))
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 8}))
    with pytest.raises(ValueError, match="not the config of a fastvp model"):
        fastvp.load(tmp_path)


def test_a_hub_subclass_of_its_own_opens_only_as_itself(tmp_path):
    hub = pytest.importorskip("huggingface_hub")

    class Residual(fastvp.SIAM, hub.PyTorchModelHubMixin):
        def predict(self, frames):
            return super().predict(frames) + frames[:, -1:]

    (model := Residual(siam().config)).save_pretrained(tmp_path)
    assert_same(Residual.from_pretrained(tmp_path, local_files_only=True, strict=True), model)
    with pytest.raises(ValueError, match="weights of a 'Residual'"):
        fastvp.load(tmp_path)
