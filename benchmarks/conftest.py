import torch

from fastvp.bench.cases import select
from fastvp.bench.contenders import choose_names, contenders


def pytest_addoption(parser):
    group = parser.getgroup("fastvp")
    group.addoption("--case", action="append", default=[], help="a name or glob; default: the small cases")
    group.addoption("--contender", action="append", default=[], help="a name or glob")
    group.addoption("--seed", type=int, default=0, help="draws the sweep's shapes")
    group.addoption("--full", action="store_true", help="add the large cases and compiled baselines")


def pytest_generate_tests(metafunc):
    if "contest" not in metafunc.fixturenames:
        return
    options = metafunc.config.option
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parameters = {}
    for case in select(device, options.case, options.full, options.seed):
        names = choose_names(case, device, options.contender, options.full)
        shared = case, device, names
        for contender in contenders(case, device):
            if contender.is_among(names):
                parameters[f"{case.name}-{contender.name}"] = shared, contender.name
    metafunc.parametrize("contest, name", parameters.values(), ids=list(parameters), indirect=["contest"])
