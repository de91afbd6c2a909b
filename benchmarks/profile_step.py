"""Print where fastvp's time goes in some cases of `fastvp bench`, by operator and kernel."""

import argparse

import torch
from torch.profiler import ProfilerActivity, profile

from fastvp.bench.cases import select
from fastvp.bench.contenders import contenders
from fastvp.bench.trial import Trial, draw_targets
from fastvp.bench.work import count


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.profile_step", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=["step/mmvp-ucf", "step/siam-mnist"])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu = device.type == "cuda"
    try:
        cases = select(device, parser.parse_args().cases)
    except ValueError as error:
        parser.error(str(error))
    for case in cases:
        workload = case.build(extras=True)
        ours = next(contender for contender in contenders(case, device) if contender.name == "fastvp")
        trial = Trial(
            ours, workload, case.mode, draw_targets(case.mode, count(case, workload).outputs, device), device
        )
        trial.sample(2)
        with profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * gpu) as profiler:
            trial.sample(1)
        order = "self_device_time_total" if gpu else "self_cpu_time_total"
        print(f"{case.name}: {case.describe()}")
        print(
            profiler.key_averages().table(sort_by=order, row_limit=50, max_name_column_width=70), flush=True
        )


if __name__ == "__main__":
    main()
