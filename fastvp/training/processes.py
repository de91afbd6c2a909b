"""The device, and the group of processes that `torchrun` may have started."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from fastvp.runtime.devices import choose_device, local_processes

if TYPE_CHECKING:
    from lightning.fabric import Fabric

Result = TypeVar("Result")


@contextmanager
def launch(device_name: str) -> Iterator["Fabric"]:
    """Lightning's Fabric for this process alone, or for all that `torchrun` started. It starts none."""
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment

    for name in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    device = choose_device(device_name)
    processes = int(os.environ["WORLD_SIZE"]) if TorchElasticEnvironment.detect() else 1
    if processes == 1:
        devices = [device.index] if device.type == "cuda" else 1
        fabric = Fabric(accelerator=device.type, devices=devices, plugins=[LightningEnvironment()])
    else:
        local = local_processes()
        if device.type == "cuda" and (device.index or local > torch.cuda.device_count()):
            raise ValueError(
                f"torchrun's {local} processes take a GPU each, from the first on, and PyTorch finds "
                f"{torch.cuda.device_count()}; change --nproc-per-node, CUDA_VISIBLE_DEVICES or --device"
            )
        fabric = Fabric(
            accelerator=device.type,
            strategy="ddp",
            devices=local,
            num_nodes=processes // local,
            plugins=[TorchElasticEnvironment()],
        )
        fabric.launch()
    if device.type == "cuda":
        torch.cuda.set_device(fabric.device)
    yield fabric
    if processes > 1:
        fabric.barrier()
        dist.destroy_process_group()


def on_first(fabric: "Fabric", work: Callable[[], Result]) -> Result:
    """Do something in the first process only. All get its result, or its error."""
    if fabric.world_size == 1:
        return work()
    outcome: Any = None
    if fabric.is_global_zero:
        try:
            outcome = work()
        except (ValueError, OSError) as error:
            outcome = error
    outcome = fabric.broadcast(outcome)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
