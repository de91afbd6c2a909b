"""The device, and the group of processes that `torchrun` may have started."""

import atexit
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fastvp.runtime.devices import choose_device, local_processes

Result = TypeVar("Result")


@dataclass(frozen=True)
class Processes:
    """This process's place among those that share a job.

    Attributes:
        device: its own.
        rank: its number, from 0.
        count: of all the processes.
    """

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Do something in the first process only. All get its result, or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome[0] = work()
            except (ValueError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, 0)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _join_group(device: torch.device) -> None:
    """Have Lightning's Fabric connect torchrun's processes. They stay connected, for any later job."""
    from lightning.fabric import Fabric  # takes seconds, so a lone process never imports it
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    for name in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    local = local_processes()
    nodes = int(os.environ["WORLD_SIZE"]) // local
    cluster = TorchElasticEnvironment()
    Fabric(accelerator=device.type, strategy="ddp", devices=local, num_nodes=nodes, plugins=cluster).launch()
    atexit.register(_leave_group)


@contextmanager
def launch(device_name: str) -> Iterator[Processes]:
    """This process alone, or all that `torchrun` started. It starts none.

    Args:
        device_name: as `choose_device` takes it. Under torchrun, each process takes the GPU of its local rank.
    """
    device = choose_device(device_name)
    processes = Processes(device)
    if dist.is_available() and dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1:
        if device.type == "cuda":
            if device.index or local_processes() > torch.cuda.device_count():
                raise ValueError(
                    f"torchrun's {local_processes()} processes take a GPU each, from the first on, and PyTorch "
                    f"finds {torch.cuda.device_count()}; change --nproc-per-node, CUDA_VISIBLE_DEVICES or --device"
                )
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if not dist.is_initialized():
            _join_group(device)
        processes = Processes(device, dist.get_rank(), dist.get_world_size())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    yield processes
    if processes.count > 1:
        dist.barrier()
