import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from fuelcpu import ops
from tests.harness import ROOT, assert_same_bits, run_python

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def example():
    import dask_cluster

    return dask_cluster


@pytest.fixture
def client(example):
    with example.local_cluster(2) as cluster, example.Client(cluster) as client:
        yield client


def run_example(*arguments):
    command = [sys.executable, ROOT / "examples/dask_cluster.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout


def test_it_starts_a_local_cluster_by_default():
    assert "linear: the same bits as one process" in run_example()


def test_it_takes_a_schedulers_address(client):
    assert "linear: the same bits as one process" in run_example(client.scheduler.address)


def test_a_worker_may_die_midway(example, client):
    from dask.distributed import Event, secede, wait

    x, weight, images = example.workload()
    blocks, image_blocks = np.array_split(x, 12), np.array_split(images, 7)

    def held_back(block):
        secede()  # so that the worker goes on with other tasks
        Event("go").wait(120)
        return block

    blocks[6:], image_blocks[3:] = client.map(held_back, blocks[6:]), client.map(held_back, image_blocks[3:])
    rows, found = example.submit_linear(client, blocks, weight), example.submit_moments(client, image_blocks)
    wait(rows[:6], timeout=120)
    (victim,) = client.who_has(rows[0])[rows[0].key]
    os.kill(client.run(os.getpid, workers=[victim])[victim], signal.SIGKILL)
    assert not found.done()
    Event("go").set()

    y, found = np.concatenate([row.result(120) for row in rows]), found.result(120)
    assert victim not in client.who_has(rows[0])[rows[0].key]
    assert_same_bits(y, example.layer(ops.pack(weight), x))
    alone = example.merged(*map(example.moments, np.array_split(images, 7)))
    assert_same_bits(found.variance, alone.variance)
    example.compare(y, found, x, weight, images)


def test_the_weight_leaves_the_client_once(example, client):
    x, weight, _ = example.workload()
    sent = client.scheduler_comm.byte_count
    client.gather(example.submit_linear(client, np.array_split(x[:12], 12), weight))
    assert weight.nbytes < client.scheduler_comm.byte_count - sent < 1.5 * weight.nbytes


def test_a_scripts_decorated_function_reaches_the_workers(client):
    program = f"""
        import numpy as np, fuelcpu
        from dask.distributed import Client
        w = np.ones((2, 3))

        @fuelcpu.compile(pure=True)
        def layer(x):
            return fuelcpu.ops.linear(x, w)

        layer(w)
        with Client({client.scheduler.address!r}) as client:
            print(client.submit(layer, np.ones(3)).result(60))
    """
    assert run_python(program) == "[3. 3.]"
