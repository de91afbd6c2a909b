"""What a patched model must survive, and the report."""

import copy
import inspect
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import fastvp
from fastvp.patching import patch, unpatch
from tests.patching import hosts
from tests.patching.compare import assert_same, patched_copy, step


@pytest.fixture
def pair():
    model = hosts.layers()
    return model, patched_copy(model), torch.randn(2, 4, 6, 5)


def fused(ops):
    """How many calls of each op: the depthwise layer's, and the dense blocks' (2 with the RRDB as one)."""
    return ops.count("dwconv2d"), ops.count("dense_block")


def test_patch_twice_and_unpatch_leave_the_model_as_it_was():
    model, x = hosts.layers(), torch.randn(2, 4, 6, 5)

    def looks():
        signatures = [inspect.signature(m.forward) for m in model.modules()]
        return repr(model), list(model.state_dict()), [id(p) for p in model.parameters()], signatures

    def insides():
        return [(type(m), set(vars(m)), dict(vars(type(m)))) for m in model.modules()]

    before, inside = looks(), insides()
    assert patch(model) == patch(model)
    assert looks() == before and isinstance(model[0], nn.Conv2d) and type(model[0]).__bases__ == (nn.Conv2d,)
    assert fused(step(model, x)[3]) == (1, 2) and not step(hosts.layers(), x)[3]
    unpatch(model)
    assert insides() == inside and not step(model, x)[3]


def test_report_and_strict_mode():
    model = nn.Sequential(hosts.Rrdb(), hosts.Block(), nn.Conv2d(4, 4, 2, groups=4))
    with pytest.raises(ValueError, match="its kernel has an even size"):
        patch(model, strict=True)
    assert type(model[0]) is hosts.Rrdb
    assert str(patch(model)).splitlines() == [
        "Replaced:",
        "  1 x RRDB: 0",
        "  4 x dense block: 0.RDB1, 0.RDB2, 0.RDB3 and 1 more",
        "Skipped:",
        "  1 x depthwise convolution: 2",
        "      its kernel has an even size",
    ]
    with pytest.raises(ValueError, match="Found no"):
        patch(nn.Linear(2, 2), strict=True)
    for function in patch, unpatch:
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
            function(model.state_dict())


def test_lazy_parametrized_and_wrapped_layers_are_skipped():
    wrapped, lazy = nn.Conv2d(4, 4, 3, 1, 1, groups=4), hosts.Block()
    normed = parametrizations.weight_norm(copy.deepcopy(wrapped))
    wrapped.forward, lazy.extra = wrapped.forward, nn.LazyLinear(2)
    reasons = [entry.reason for entry in patch(nn.ModuleList([wrapped, normed, lazy])).skipped]
    assert all(word in r for word, r in zip(["replaced", "parametrization", "lazy"], reasons, strict=True))


def test_copies_use_their_own_weights(pair):
    model, patched, x = pair
    other, copied = hosts.layers().double(), copy.deepcopy(patched).double()
    copied.load_state_dict(other.state_dict(), assign=True)
    assert fused(assert_same(copy.deepcopy(other), copied, x.double())) == (1, 2)
    unpatch(copied)
    assert fused(assert_same(model, patched, x)) == (1, 2)

    replica = patched[0]._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * patched[0].weight, 2 * patched[0].bias
    torch.testing.assert_close(replica(x), 2 * model[0](x))


def test_a_pickle_opens_in_a_fresh_process(tmp_path):
    model = hosts.Authors().eval()
    x = model.clip()
    torch.save((patched_copy(model), x, model(x)), tmp_path / "model.pt")
    script = f"""
import torch
model, x, expected = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
from fastvp.ops import record
with record() as log:
    torch.testing.assert_close(model(x), expected)
assert "compose" in dict(log)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def _weight_norm(module):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(module).weight_g.data.mul_(2)


HOOKS = {
    "forward": lambda m: m.register_forward_hook(lambda m, args, y: 2 * y),
    "before": lambda m: m.register_forward_pre_hook(lambda m, args: 2 * args[0]),
    "backward": lambda m: m.register_full_backward_hook(lambda m, grads, _: (2 * grads[0],)),
    "prune": lambda m: prune.l1_unstructured(m, "weight", 0.5),
    "weight_norm": _weight_norm,
}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("name", HOOKS)
def test_hooks_before_or_after_patching(pair, name, first):
    model, patched, x = pair
    if first:
        unpatch(patched)
    for m in model, patched:
        HOOKS[name](m[0]), HOOKS[name](m[1].RDB2.conv2)
    if first:
        patch(patched, strict=True)
    assert fused(assert_same(model, patched, x)) == (1, 3)


def test_a_pruned_predictor_can_be_patched():
    model = hosts.Authors()
    prune.l1_unstructured(model.predictor.predictor.conv1_1, "weight", 0.5)
    assert "hook" in {entry.name: entry.reason for entry in patch(model, strict=True).replaced}["predictor"]


def test_global_hooks_fire_and_removing_a_hook_restores_the_speed(pair):
    model, patched, x = pair
    names = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: names.append(type(m).__name__)):
        model(x), patched(x)
    assert names[: len(names) // 2] == names[len(names) // 2 :]
    assert fused(assert_same(model, patched, x)) == (1, 2)


EDITS = {
    "slope": (lambda m: setattr(m[3].lrelu, "negative_slope", 0.5), (1, 1)),
    "activation": (lambda m: setattr(m[1].RDB1, "lrelu", nn.GELU()), (1, 3)),
    "padding mode": (lambda m: setattr(m[0], "padding_mode", "reflect"), (0, 2)),
    "bias": (lambda m: setattr(m[3].conv1, "bias", None), (1, 2)),
    "frozen": (lambda m: m[1].requires_grad_(False), (1, 2)),
    "parametrized": (
        lambda m: [parametrize.register_parametrization(c, "weight", nn.Tanh()) for c in (m[0], m[3].conv1)],
        (1, 1),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_later_edits_take_effect(pair, name):
    model, patched, x = pair
    edit, calls = EDITS[name]
    edit(model), edit(patched)
    assert fused(assert_same(model, patched, x)) == calls
    unpatch(patched)
    assert not assert_same(model, patched, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pair, reentrant):
    assert fused(assert_same(*pair, lambda m, x: checkpoint(m, x, use_reentrant=reentrant))) == (1, 2)


def test_autocast_gives_each_layer_its_dtype(pair):
    model, patched, x = pair
    with torch.autocast("cpu", torch.bfloat16):
        for ours, theirs in zip(patched, model, strict=True):
            torch.testing.assert_close(ours(x), theirs(x), rtol=0.02, atol=0.02)


def test_distributed_data_parallel(pair, tmp_path, monkeypatch):
    model, patched, x = pair
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(patched)
        patch(wrapped, strict=True)
        for _ in range(2):
            assert fused(assert_same(model, wrapped, x)) == (1, 2)
    finally:
        torch.distributed.destroy_process_group()


def test_data_parallel(device):
    model = hosts.Authors().to(device).eval()
    wrapped = nn.DataParallel(copy.deepcopy(model))
    assert patch(wrapped, strict=True).replaced[0].name == "module"
    assert "compose" in assert_same(model, wrapped, model.clip().to(device))


def test_compile_traces_our_ops_and_notices_an_edit(pair):
    model, patched, x = pair
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    compiled = torch.compile(patched, fullgraph=True, backend=backend)
    assert_same(model, compiled, x)
    assert "fastvp" in graphs[0]
    model[3].lrelu.negative_slope = patched[3].lrelu.negative_slope = 0.5
    assert_same(model, compiled, x)


def test_the_reference_backend_and_export_run_the_original(pair):
    model, patched, x = pair
    with fastvp.backend("reference"):
        assert not step(patched, x)[3] and torch.equal(patched(x), model(x))
    program = torch.export.export(patched.eval(), (x,))
    assert "fastvp" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), patched(x))
