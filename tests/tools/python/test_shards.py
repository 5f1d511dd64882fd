"""Ranks that each hold a share of the weights, over Gloo on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import koila
import pytest
from fitting import mlp


def test_two_ranks_train_as_one_process_in_half_its_memory():
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launch.split(), Path(__file__).with_name("sharded_job.py")]
    package = Path(koila.__file__).parents[1]
    paths = os.pathsep.join([str(package), *sys.path])
    settings = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)


def test_sharding_needs_a_process_group():
    with pytest.raises(koila.Error, match="init_process_group"):
        koila.fit(mlp(4, 4), shard=True)
