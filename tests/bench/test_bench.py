import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from benchmarks import gpu_check, gpu_tests, publish, report, stages, tables
from fastvp.bench import floor, measure, memory, results, table, workloads
from fastvp.bench.case import Case, Workload
from fastvp.bench.cases import all_cases, select
from fastvp.bench.contenders import NAMES, choose_names, contenders
from fastvp.bench.judge import Judge
from fastvp.bench.sweep import sweep
from fastvp.bench.work import Work, count
from fastvp.cli import app
from fastvp.ops.core.dispatch import OPS, state
from fastvp.runtime.memory import bounded, is_exhausted

CPU = torch.device("cpu")
EAGER = set(NAMES) - {"compiled"}
TINY_MMVP = dict(preset="mmvp-ucf", batch=1, size=(64, 32), width=4, encoder_blocks=1, decoder_blocks=0)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """One call a sample, and a device that copies 1 GB/s, multiplies at 10 GFLOP/s and launches in 1 us."""
    monkeypatch.setattr(measure, "SAMPLE", 0)
    monkeypatch.setattr(measure, "_release", lambda device: None)
    monkeypatch.setattr(floor, "_copy_rate", lambda *_: 1e9)
    monkeypatch.setattr(floor, "_product_rate", lambda *_: 1e10)
    monkeypatch.setattr(floor, "_launch", lambda *_: 1e-6)


def run(builder, mode="backward", names=EAGER, device=CPU, **options):
    case = Case("case", builder, options.pop("settings", {}), mode, seconds=0, **options)
    return measure.measure(case, device, names)


def statuses(row):
    return {name: facts["status"] for name, facts in row["contenders"].items()}


def unlike_the_reference(ours):
    """A builder of sin(x), which every other backend computes with `ours`."""

    def builder(size=50):
        call = workloads.Call(lambda x: x.sin() if state.backend == "reference" else ours(x))
        return Workload(call, [torch.randn(size)])

    return builder


def test_every_op_has_a_small_case_and_a_tiny_one():
    cases = all_cases(CPU)
    assert len({case.name for case in cases}) == len(cases)
    assert max(len(case.name) for case in cases) <= 29
    assert {f"{prefix}/{op}" for prefix in ("small", "sweep/tiny") for op in OPS} <= {
        case.name for case in cases
    }


def test_the_sweep_follows_its_seed():
    first, second = sweep(1), sweep(2)
    assert first == sweep(1) and {case.seed for case in second} == {2}
    assert all(a.name == b.name and a.settings != b.settings for a, b in zip(first, second, strict=True))
    assert len(select(CPU, ["sweep/inception/*"], seed=1)) >= 11
    assert "shape=" + "x".join(map(str, second[0].settings["shape"])) in bench("--list", "--seed", 2).output


def test_the_published_rows_exist_and_headlines_meet_torch_compile():
    patterns = {word for arguments in publish.STAGES.values() for word in arguments.split() if "/" in word}
    assert {case.name for case in select(CPU, [*patterns - {"host/*"}])} <= {
        case.name for case in all_cases(CPU)
    }
    compiled = {word for line in publish.STAGES.values() if "--full" in line for word in line.split()}
    assert set(tables.HEADLINE) <= compiled


def test_best_against_best_takes_each_sides_faster_precision():
    settings = dict(shape=(1, 4, 5, 6), kernel=3)
    row = run(workloads.dwconv2d, settings=settings, dtype=torch.bfloat16, any_precision=True)
    assert set(statuses(row).values()) == {"ok"}, results.faults(row)
    for facts in row["contenders"].values():
        facts["median"] = 10
    row["contenders"]["eager-channels-last-float32"]["median"] = 6
    row["contenders"]["fastvp-float32"]["median"] = 2
    assert results.speedup(row, "tuned") == 3
    assert results.fastest(row | {"any_precision": False}, "tuned")["median"] == 10


def test_the_compiled_baseline_takes_the_faster_eager_layout(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    case = Case("case", workloads.dwconv2d, dict(shape=(1, 4, 5, 6), kernel=3), seconds=0)
    entries = measure.Contest(case, CPU, NAMES).entries
    faster = min(entries["reference"], entries["eager-channels-last"], key=lambda entry: entry.estimate)
    assert entries["compiled"].facts["layout"] == faster.facts["layout"]


def test_a_stream_is_checked_and_timed_beside_whole_windows():
    settings = dict(preset="mmvp-ucf-mini", size=(32, 32))
    row = run(
        workloads.next_frame, "forward", {"fastvp", "plain"}, settings=settings, extras=dict(stream=True)
    )
    assert statuses(row) == {"fastvp": "ok", "plain": "ok"}, results.faults(row)
    assert "over fastvp without" in table.lines("case", row)


@pytest.mark.parametrize("case", select(CPU, ["sweep/tiny/*"]), ids=lambda case: case.name)
def test_every_op_is_checked_and_timed(case, device):
    row = measure.measure(replace(case, seconds=0), device, EAGER)
    assert set(statuses(row).values()) == {"ok"}, results.faults(row)
    assert case.settings["op"] in row["contenders"]["fastvp"]["ran"]
    assert results.speedup(row, "reference") >= results.speedup(row, "tuned") > 0
    assert max(map(len, [*table.HEADER.splitlines(), table.lines(case.name, row)])) <= 100


def test_a_training_step_records_what_it_keeps(device):
    names = {"reference", "fastvp", "fastvp-graphs"}
    row = run(workloads.model, "step", names, device, settings=TINY_MMVP, extras=dict(recompute=True))
    assert set(statuses(row).values()) == {"ok"}, results.faults(row)
    ours, theirs = row["contenders"]["fastvp"], row["contenders"]["reference"]
    assert 0 < ours["kept_bytes"] < theirs["kept_bytes"]
    assert row["shapes"] == [[1, 4, 3, 64, 32]]


@pytest.mark.parametrize(
    "name, op", [("esrgan", "dense_block"), ("attention", "dwconv2d"), ("separable", "dwconv2d")]
)
def test_only_fastvp_is_patched(name, op):
    (case,) = select(CPU, [f"sweep/patch/{name}-1"])
    settings = {**case.settings, "shape": (1, 4, 5, 6)}
    row = run(case.builder, settings=settings, layout="strided", dtype=torch.bfloat16)
    assert set(statuses(row).values()) == {"ok"}, results.faults(row)
    assert op in row["contenders"]["fastvp"]["ran"]
    assert row["contenders"]["reference"]["dtype"] == "float32"
    assert results.fastest(row, "tuned")["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "ours, status, reason",
    [
        (lambda x: x.sin() * 1.01, "wrong", "output 0"),
        (lambda x: x.sin().detach() + x - x.detach(), "wrong", "gradient of input 0"),
        (lambda x: x.sin() * torch.nan, "wrong", "inf"),
        (lambda x: x.sin().view(7), "failed", "RuntimeError"),
        (lambda x: x.new_empty(2**50), "out of memory", "allocate"),
    ],
)
def test_a_bad_result_is_reported_and_not_timed(ours, status, reason):
    row = run(unlike_the_reference(ours))
    facts = row["contenders"]["fastvp"]
    assert (facts["status"], "median" in facts) == (status, False)
    assert reason in facts["reason"] and reason in table.lines("case", row)
    assert results.is_broken(row) == (status != "out of memory")
    assert results.speedup(row, "tuned") is None


def test_fastvp_alone_is_still_checked():
    row = run(unlike_the_reference(torch.cos), names={"fastvp"})
    assert statuses(row) == {"fastvp": "wrong"}


def test_a_rounded_result_may_be_three_times_as_far_off_as_pytorchs():
    judge, x = Judge(rounds=True), torch.tensor([-1.0, 1.0])
    assert judge("reference", {"output": x}) == (0, None)
    assert judge("eager-contiguous", {"output": x * 1.1})[1] is None
    assert judge("fastvp", {"output": x * 1.29})[1] is None
    assert judge("fastvp", {"output": x * 1.31})[1] is not None


def test_a_baseline_that_drifts_still_counts():
    judge, x = Judge(rounds=False), torch.tensor([-1.0, 1.0])
    judge("reference", {"output": x})
    assert judge("eager-channels-last", {"output": x * 1.01})[1] is None
    assert judge("compiled", {"output": x * 2})[1] is not None
    assert judge("fastvp", {"output": x * 1.01})[1] is not None


@pytest.mark.parametrize("ours, status", [(torch.sin, "ok"), (torch.cos, "wrong")])
def test_a_baseline_that_would_not_fit_is_not_started(monkeypatch, ours, status):
    monkeypatch.setattr(measure, "HEADROOM", 1e6)
    monkeypatch.setattr(measure, "available", lambda: 10**9)
    row = run(unlike_the_reference(ours), settings=dict(size=1000), smaller=dict(size=10))
    assert statuses(row) == {"reference": "out of memory", "fastvp": status}
    assert "first_call" not in row["contenders"]["reference"]
    assert row["checked_on"].endswith("size=10")
    assert statuses(run(unlike_the_reference(ours), settings=dict(size=1000)))["fastvp"] == "unchecked"


@linux
def test_memory_past_what_is_free_raises(monkeypatch):
    monkeypatch.setattr("fastvp.runtime.memory.available", lambda: 2**26)
    with pytest.raises(RuntimeError) as caught, bounded(CPU):
        torch.empty(2**28)
    assert is_exhausted(caught.value)
    assert torch.empty(2**28).nbytes == 2**30


@linux
def test_peak_memory_counts_what_was_freed_again(device):
    peak = memory.Peak(device)
    torch.ones(2**24, device=device)
    if peak.start is None:
        pytest.skip("this kernel can't reset its high-water mark")
    assert peak.rise() == pytest.approx(2**26, rel=0.3)


def test_kept_bytes_count_a_storage_once_and_no_parameter():
    layer, x = nn.Linear(8, 4), torch.randn(100, 8, requires_grad=True)
    with memory.kept_for_backward(layer.parameters()) as kept:
        (layer(x).relu().sum() + (x[:50] * x[50:]).sum()).backward()
    assert sum(kept.values()) == 4 * (100 * 8 + 100 * 4)


def test_contenders_take_turns():
    order = []

    def builder():
        return Workload(workloads.Call(lambda x: order.append(state.backend) or x + 1), [torch.randn(3)])

    run(builder, "forward")
    assert order[-4:] == ["reference", "reference", "auto", "auto"]  # each sample follows an untimed call
    order.clear()
    entries = list(measure.Contest(Case("case", builder, {}, "forward"), CPU, EAGER).entries.values())
    for entry in entries:
        entry.sample = lambda entry=entry: order.append(entry.contender.name) or 1.0
    measure._interleave(entries, 2.0)
    assert order[-6:] == ["reference", "fastvp", "fastvp", "reference", "reference", "fastvp"]


def test_median_and_spread():
    assert measure.timing([1, 2, 3, 4, 5, 6, 70]) == dict(median=4, spread=1, samples=7)
    assert measure.timing([2.0]) == dict(median=2, spread=None, samples=1)


def test_the_work_of_the_floor():
    def work(builder, mode, **settings):
        case = Case("case", builder, settings, mode)
        return count(case, case.build())

    linear = work(workloads.mlp, "backward", rows=10, widths=(3, 5))
    assert (linear.matrix_flops, linear.bytes) == (3 * 2 * 10 * 3 * 5, 4 * (3 * 30 + 2 * 50 + 3 * 20))
    stencil = work(workloads.dwconv2d, "forward", shape=(1, 2, 4, 5), kernel=3, dilation=2)
    assert (stencil.matrix_flops, stencil.stencil_flops) == (0, 2 * 2 * (2 + 4 + 2) * (3 + 5 + 3))
    assert work(workloads.compose, "forward", shape=(1, 4, 7, 2, 3), ahead=2).matrix_flops == 2 * 5 * 7 * 36
    # mmvp-ucf moves 1,920 channels on its fine grid and 256 on its coarse one.
    products = 2 * (4 * 1920 + 3 * 32) * 16**2 + 2 * (4 * 256 + 3 * 64) * 4**2
    assert workloads.model("mmvp-ucf", 1, (59, 59)).products == products


@pytest.mark.parametrize(
    "size, flops, bound, seconds", [(1e9, 1e9, "bytes", 1), (1e3, 1e10, "flops", 2), (1, 1, "launch", 1e-6)]
)
def test_the_floor_is_the_largest_limit(size, flops, bound, seconds):
    found = floor.floor(Work([], size, flops, flops, 0), CPU, torch.float32)
    assert (found["bound"], found["seconds"]) == (bound, seconds)


def test_selection():
    assert {case.group for case in select(CPU)} == {"small"}
    assert {case.group for case in select(CPU, full=True)} == {"small", "large"}
    assert [case.name for case in select(CPU, ["step/mmvp-ucf", "step/mmvp-uc?"])] == ["step/mmvp-ucf"]
    assert select(CPU, ["sweep"]) == select(CPU, ["sweep/*"])
    (case,) = select(CPU, ["step/mmvp-ucf"])
    assert choose_names(case, CPU, full=True) - choose_names(case, CPU) == {"compiled"}
    on_gpu = contenders(replace(case, extras=dict(recompute=True)), torch.device("cuda"))
    assert tuple(contender.name for contender in on_gpu) == NAMES


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--cpu", "--seconds", "0", *map(str, arguments)])


def test_partial_runs_merge_into_one_file(tmp_path):
    path = tmp_path / "new folder" / "rows.json"
    assert bench("sweep/tiny/mlp", "sweep/tiny/compose", "-c", "reference", "--json", path).exit_code == 0
    assert bench("sweep/tiny/mlp", "-c", "fast*", "--json", path).exit_code == 0
    rows = results.read(path)[1]
    assert list(rows["sweep/tiny/mlp"]["contenders"]) == ["reference", "fastvp"]
    assert list(rows["sweep/tiny/compose"]["contenders"]) == ["reference"]
    changed = rows["sweep/tiny/mlp"] | {"shapes": [[9, 9]], "contenders": {}}
    assert results.merge(path, "sweep/tiny/mlp", changed)["contenders"] == {}


@pytest.mark.parametrize(
    "content, message",
    [
        ("my notes", "not a file of fastvp bench"),
        ("[1]", "not a file of fastvp bench"),
        (json.dumps({"format": results.FORMAT, "device": "Other", "rows": {}}), "holds results for Other"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, content, message):
    path = tmp_path / "rows.json"
    path.write_text(content)
    assert message in str(bench("sweep/tiny/mlp", "--json", path).exception)
    assert path.read_text() == content


def test_unknown_names_are_refused():
    assert "no case matches 'nothing'" in str(bench("nothing").exception)
    assert "no contender matches 'nobody'" in str(bench("-c", "nobody").exception)


def made_up(shape, **medians):
    timed = {
        name: dict(status="ok", dtype="float32", commit="abc", median=median, peak_bytes=median * 1e9)
        for name, median in medians.items()
    }
    unfit = dict(status="out of memory", dtype="float32", commit="abc", reason="needs <b>|9| GB")
    case = dict(workload="w", shapes=[shape], mode="forward", dtype="float32", layout="contiguous")
    environment = dict(device="Chip | $1_$", torch="2")
    return dict(
        **case, environment=environment, floor=dict(seconds=0.5), contenders={"reference": unfit} | timed
    )


@pytest.fixture
def project(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(report.ROOT / "docs" / "benchmarks.md", tmp_path / "docs")
    (tmp_path / "README.md").write_text("top\n<!-- headline -->\nold\n<!-- /headline -->\nend\n")
    rows = {
        "infer/mmvp-ucf/512": made_up([1, 4, 3, 512, 512], fastvp=1, reference=4, compiled=3),
        "infer/mmvp-ucf/1080p": made_up([1, 4, 3, 1080, 1920], fastvp=2),
        "infer/mmvp-local/1080p": made_up([1, 4, 3, 1080, 1920], fastvp=0.25),
        "step/siam-mnist": made_up([2], fastvp=1, reference=7),
        "pair/siam-mnist": made_up([2], fastvp=2, reference=1),
        "pair/siam-human": made_up([2], fastvp=1, reference=2),
        "stream/mmvp-ucf": made_up([1], fastvp=1, plain=1.5),
        "host/resnet": made_up([1], fastvp=1, reference=1) | {"workload": "timm_model name=resnet18"},
        "sweep/a": made_up([2], fastvp=1, reference=2) | {"seed": 7},
        "sweep/b": made_up([2], fastvp=2, reference=1) | {"seed": 7},
    }
    for name, row in rows.items():
        results.merge(tmp_path / "benchmarks" / "results" / "chip.json", name, row)
    return tmp_path


def test_worst_rows_come_first(project):
    lines = bench("sweep/*", "--worst", project / "benchmarks" / "results" / "chip.json").output.splitlines()
    assert [line.split()[0] for line in lines[3:]] == ["sweep/b", "sweep/a"]


def test_the_report_shows_losses_and_failures(project):
    pytest.importorskip("matplotlib")
    report.write(project)
    page, readme = (path.read_text(encoding="utf-8") for path in report.pages(project))
    assert [page, readme] == list(report.pages(project).values())
    assert "| **0.50x** | **0.50x**† | - | 25% |" in page and "pair/siam-human" not in page
    assert "`sweep/b`" in page and "`sweep/a`" not in page
    assert "| timm's `resnet18` | forward, 1, float32 | none | 1.00 s | 1.00x |" in page
    assert "is 1.50x as fast as fastvp window" in page and "predicts 8.00x as fast" in page
    assert r"reference: out of memory: needs \<b\>\|9\| GB" in page
    assert readme.startswith("top\n") and readme.endswith("\nend\n") and "old" not in readme
    assert "| 1.00 s | 4.00x | 3.00x | 1.00 GB / 4.00 GB |" in readme
    assert "| 2.00 s | OOM | OOM | - | 25% | 2.00 GB / OOM |" in page
    assert "7.00x" in page and "7.00x" not in readme  # it was not timed against torch.compile
    assert "Over 2 shapes drawn from seed 7" in readme and "more than 5% slower: 1." in readme
    plots = list((project / "docs" / "plots").iterdir())
    assert len(plots) == 4
    assert all(f"(plots/{plot.name})" in page and "Chip | $1_$" in plot.read_text() for plot in plots)


def test_the_report_takes_any_one_row_or_contender(project):
    device, rows = results.read(project / "benchmarks" / "results" / "chip.json")
    for name, row in rows.items():
        for contender, facts in row["contenders"].items():
            alone = {name: row | {"contenders": {contender: facts}}}
            assert tables.device_page(device, alone, "chip.json", {}).startswith("### Chip")
            assert tables.headline({device: alone})


def test_the_committed_tables_are_what_the_committed_results_give():
    for path, text in report.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m benchmarks.report"


def test_the_gpu_check_goes_on_past_a_failure(tmp_path):
    def stage(code):
        return stages.Stage([sys.executable, "-S", "-c", code], "all.log")

    assert not stages.run_all({"hangs": stage("import time; time.sleep(60)")}, tmp_path, each=0.2)
    missing = stages.Stage([str(tmp_path / "absent")], "all.log")
    chosen = {"fails": stage("raise SystemExit(3)"), "missing": missing, "works": stage("print(6 * 7)")}
    assert not stages.run_all(chosen, tmp_path)
    assert stages.run_all({"works": chosen["works"]}, tmp_path)
    summary = (tmp_path / "summary.txt").read_text().splitlines()
    verdicts = "stopped at its limit", "exit status 3", "can't start", "passed", "passed"
    assert all(verdict in line for verdict, line in zip(verdicts, summary, strict=True))
    assert "\n42\n" in (tmp_path / "all.log").read_text()
    assert len({stage.log for stage in gpu_check.stages(tmp_path).values()}) + 2 <= 8


def test_a_stage_leaves_time_for_those_after_it(tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr(stages, "run", lambda name, stage, out, limit: limits.append(limit) or "passed")
    stages.run_all({name: stages.Stage([], "log", 20) for name in "abc"}, tmp_path, total=100 + stages.GRACE)
    assert limits == pytest.approx([60, 80, 100], abs=15)


def test_the_default_gpu_check_tunes_first_and_fits_in_9_minutes(tmp_path):
    every = gpu_check.stages(tmp_path)
    default = [name for name, stage in every.items() if stage.reserved]
    assert default.index("tune") < default.index("steps")
    assert sum(stage.reserved for stage in every.values()) <= gpu_check.DEFAULT_LIMIT < 9 * 60
    assert "not huge" in every["tests"].command and "-n" not in every["huge"].command


@pytest.mark.parametrize("module, outcome", [("lpips", "skipped"), ("fastvp.gone", "failed")])
def test_the_gpu_check_skips_only_what_needs_a_missing_extra(module, outcome):
    error = f"ModuleNotFoundError: No module named '{module}'"
    collected = pytest.CollectReport("tests/test_a.py", "failed", error, None)
    assert gpu_tests.skip_if_extra_is_missing(collected).outcome == outcome
