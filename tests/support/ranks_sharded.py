"""Sharded models and DTensor values under torchrun. The arguments are meshes, such as ``2`` or ``2x2``."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import unilog


def train(mesh, project, logs_first):
    """Beside the watch, it logs the norm as a collective gives it, and as torch's own clipping does."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with unilog.start([], project=project) as run:
        run.watch(model, every=2)
        for _ in range(4):
            optimizer.zero_grad()
            loss = model(torch.full((1, 4), dist.get_rank() + 1.0)).square().sum()
            if logs_first:
                run.log({"loss": loss})
            loss.backward()
            gradients = [parameter.grad for parameter in model.parameters()]
            true = torch.cat([gradient.full_tensor().flatten() for gradient in gradients]).norm()
            by_torch = torch.nn.utils.get_total_norm(gradients)
            optimizer.step()
            run.log({"true": true, "by_torch": by_torch}, phase="val" if logs_first else "train")


def values(mesh, project):
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
    numbers = distribute_tensor(torch.tensor([1.0, 2.0, 3.0, 4.0]), mesh, placements)
    everywhere = distribute_tensor(torch.tensor(8.0), mesh, [Replicate()] * mesh.ndim)
    with unilog.start([], project=project, reduce={"*tokens": "sum", "sum": ["mean", "max"]}) as run:
        run.log({"sum": numbers.sum(), "mean": numbers.mean(), "norm": torch.linalg.vector_norm(numbers)})
        run.log({"global_tokens": everywhere, "summed_tokens": numbers.sum(), "own_tokens": 8})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for shape in sys.argv[1:]:
        sizes = tuple(map(int, shape.split("x")))
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "shard")[-len(sizes) :])
        train(mesh, f"after-{shape}", logs_first=False)
        train(mesh, f"first-{shape}", logs_first=True)
        values(mesh, f"values-{shape}")
    dist.barrier()
    dist.destroy_process_group()
