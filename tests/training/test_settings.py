import pytest
import torch

pytest.importorskip("yaml")

from fastvp.models.presets import PRESETS
from fastvp.runs.folder import Record, RunFolder, read_record
from fastvp.runs.recipes import RECIPES, Recipe
from fastvp.runs.settings import Settings, gather, typed_settings


def from_file(tmp_path, text, assignments=(), **options):
    path = tmp_path / "settings.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Settings.of("mmvp-ucf").override(gather(path, typed_settings(list(assignments), options)))


def test_the_published_recipes():
    published = {name: recipe for name, recipe in RECIPES.items() if name != "mmvp-local"}
    assert {(r.loss, r.clip_norm, r.average, r.crop) for r in published.values()} == {("mse", None, 0, None)}
    found = {name: (r.optimizer, r.lr, r.schedule, r.batch_size, r.epochs) for name, r in published.items()}
    assert found == {
        "mmvp-ucf": ("adamw", 1e-3, "cosine", 3, 50),
        "mmvp-ucf-mini": ("adamw", 1e-3, "cosine", 3, 50),
        "mmvp-kth": ("adamw", 1e-3, "cosine", 16, 150),
        "mmvp-mnist": ("adam", 1e-3, "one-cycle", 16, 200),
        "siam-mnist": ("adam", 1e-3, "one-cycle", 16, 200),
        "siam-taxibj": ("adam", 5e-4, "cosine", 16, 50),
        "siam-weather": ("adam", 5e-3, "cosine", 16, 50),
        "siam-human": ("adam", 1e-3, "cosine", 16, 50),
    }
    assert [name for name, recipe in RECIPES.items() if recipe.augment] == ["mmvp-ucf", "mmvp-ucf-mini"]


@pytest.mark.parametrize("total", [2, 4, 10, 57])
@pytest.mark.parametrize("schedule", ["cosine", "one-cycle"])
def test_schedules_are_pytorchs(schedule, total):
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)], 1e-3)
    if schedule == "cosine":
        stock = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total, 1e-6)
    else:
        stock = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total)
    for step in range(total):
        assert Recipe((8, 8), schedule=schedule).rate(step, total) == pytest.approx(stock.get_last_lr()[0])
        optimizer.step()
        stock.step()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(tmp_path, encoding):
    text = (
        "# mine\r\nlr: 1e-4\r\nBatch-Size: '8'\r\nsteps: 1e3\r\nseed: 010\r\naugment: No\r\nsize: [48, 64]\r\n"
        "model:\r\n  sources: [f1]\r\n  filter_width: ~\r\nmodel.width: 8\r\ndata:\r\n  value_range: -1,1\r\n"
    )
    settings = from_file(tmp_path, text.encode(encoding))
    recipe, model = settings.recipe, settings.model
    assert (recipe.lr, recipe.batch_size, recipe.steps, recipe.seed) == (1e-4, 8, 1000, 10)
    assert (recipe.augment, recipe.size, settings.data.value_range) == (False, (48, 64), (-1, 1))
    assert (model.sources, model.filter_width, model.width) == (("f1",), None, 8)


def test_names_of_choices_ignore_case(tmp_path):
    text = (
        "preset: MMVP-UCF\noptimizer: AdamW\nschedule: One-Cycle\nprecision: BFloat16\nloss: L1 + 0.5 SSIM\n"
        "size: Native\nmodel: {predictor: UNet, sources: [Frames, F1]}\ndata: {split: Time}"
    )
    assert from_file(tmp_path, text) == from_file(tmp_path, text.lower())
    assert from_file(tmp_path, "data: {array_key: SST}").data.array_key == "SST"


def test_the_fast_recipe_goes_under_what_is_typed():
    recipe = Settings.of("mmvp-kth").override(gather(None, {"lr": 1e-4}, "mmvp-kth")).recipe
    assert (recipe.optimizer, recipe.lr, recipe.epochs) == ("muon", 1e-4, 150)


def test_the_command_line_goes_over_the_file(tmp_path):
    settings = from_file(tmp_path, "lr: 1\nsteps: 9\nseed: 4", ["model.downsample=2,2,2"], lr=0.5, epochs=2)
    assert (settings.recipe.lr, settings.recipe.total_steps(30), settings.recipe.seed) == (0.5, 20, 4)
    assert settings.model.downsample == (2, 2, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nseed: 2\nlr: 3", "lr is set twice.*line 3"),
        ("model:\n  width: 8\nmodel.width: 4", "model.width is set twice"),
        ("bach_size: 2", "unknown setting 'bach_size'; did you mean batch_size"),
        ("width: 2", "did you mean model.width"),
        ("model:\n  depth: 2", "unknown setting 'model.depth'"),
        ("model: mmvp-kth", "model is a section"),
        ("preset: siam-mnist", "for the preset 'siam-mnist'"),
        ("lr: 0,001", "lr must be a number; got '0,001'"),
        ("lr: nan", "lr must be from 0"),
        ("lr: [1]", "lr must be a number"),
        ("lr:", "lr must be a number"),
        ("steps: 1.000", "steps must be a whole number"),
        ("steps: 0", "steps must be a whole number of at least 1"),
        ("size: 0x10", "size must be HxW"),
        ("augment: maybe", "augment must be true or false"),
        ("accumulate: 4", "can't exceed batch_size"),
        ("", "is empty"),
        ("# lr: 1\n\n", "is empty"),
        ("---\n", "is empty"),
        ("loss: l1+", "loss must be one of"),
        ("average: 1", "average is a decay"),
        ("clip_norm: 0", "clip_norm must be above 0"),
        ("crop: big", "crop must be HxW"),
        ("size:", "size must be HxW"),
        ("- lr: 1", "must hold settings"),
        ("lr: !!python/object/apply:os.getcwd []", "lr must be a number"),
        ("model:\n\twidth: 4", "can't be read.*line 2"),
        (b"lr: \xff", "can't be read"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        from_file(tmp_path, text)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_record_reads_back_and_serves_as_a_config(tmp_path, preset):
    settings = Settings.of(preset).override(
        {"lr": "1e-7", "data.array_key": "010", "data.value_range": "0 9"}
    )
    record = Record(settings, "/données/a: b #1", "00012345e1", (278.1234567891, 21.5))
    RunFolder(tmp_path).begin(record)
    assert read_record(tmp_path) == record
    assert Settings.of(preset).override(gather(tmp_path / "run.yaml", {})) == settings


FORMAT_1 = """\
format: 1
preset: mmvp-ucf-mini
size: [64, 96]
batch_size: 2
accumulate: 1
epochs: 50
steps: 40
optimizer: adamw
lr: 0.003
final_lr: 1.0e-06
schedule: cosine
weight_decay: 0.01
augment: true
precision: auto
deterministic: false
seed: 0
val_every: 20
model: {channels: 3, in_frames: 4, out_frames: 1, width: 16, motion_width: 8, downsample: [2, 4, 2],
  predictor: unet, filter_block: true, filter_width: null, enhancer_width: null, sources: [frames, f1],
  encoder_blocks: 0, decoder_blocks: 0, enhancer_blocks: 0, offset: 0.5, recompute: false}
data: {value_range: null, axes: null, array_key: null, standardise: false, scale: null, split: time,
  split_seed: 0, lists: null, cache: null}
source: {path: /data/clip.mp4, fingerprint: 09586d400c93e85e}
"""


def test_format_1_keeps_opening_and_a_later_one_is_named(tmp_path):
    (tmp_path / "run.yaml").write_text(FORMAT_1)
    record = read_record(tmp_path)
    assert (record.settings.recipe.size, record.data_options().split) == ((64, 96), "time")
    (tmp_path / "run.yaml").write_text(FORMAT_1.replace("format: 1", "format: 99"))
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        read_record(tmp_path)
