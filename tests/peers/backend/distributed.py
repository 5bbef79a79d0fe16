"""One of two processes under DistributedDataParallel. It takes the file in which they meet, and its rank."""

import copy
import os
import sys

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.peers.backend.harness import assert_agree, left, reported


class Network(nn.Sequential):
    """Dynamo does not start on the frames of torch.nn."""

    def forward(self, x):
        return super().forward(x)


def main(meeting, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    torch.manual_seed(0)
    # More than one bucket of gradients, so that Dynamo cuts the graph.
    alone = Network(nn.Linear(600, 600), nn.GELU(), nn.Linear(600, 600), nn.LayerNorm(600), nn.Linear(600, 3))
    shared = DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1)
    ours = torch.compile(shared, backend="fuelcpu")
    for x in torch.randn(3, 2, 5, 600):
        alone(x).square().mean().backward()
        _, report = reported(lambda x=x: ours(x[rank]).square().mean().backward())
        assert_agree([w.grad for w in shared.parameters()], [w.grad for w in alone.parameters()])
        assert len(report.graphs) > 2
        assert not left(report)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
