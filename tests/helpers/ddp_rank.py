"""One of two DDP processes, which trains every optimizer on its half of each batch."""

import os
import sys
from pathlib import Path

import optimizer_loop
import reference
import torch

from tdtorch.metrics import RMSValueError


def main(directory, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    rendezvous = (directory / "rendezvous").as_uri()
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    results = {}
    for name in [*reference.ALL, "TDRCLambda"]:
        torch.manual_seed(0)
        critic = optimizer_loop.build_critic(name)
        parallel = torch.nn.parallel.DistributedDataParallel(critic)
        optimizer = optimizer_loop.build_optimizer(name, critic)
        for row in reference.create_random_rows(0, 5, 4, 3):
            optimizer.zero_grad()
            half = optimizer_loop.to_tensors(field[rank::2] for field in row)
            optimizer_loop.compute_loss(name, optimizer, parallel, half).backward()
            optimizer.step()
        results[name] = optimizer_loop.flatten_params(critic.parameters())
    metric = RMSValueError(population=True)
    if rank == 0:  # the other rank's state is still a scalar
        metric.update(torch.tensor([[1.0, 7.0], [2.0, 2.0]]), torch.zeros(2))
    results["metric"] = metric.compute()
    torch.save(results, directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
