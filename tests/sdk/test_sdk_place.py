import argparse
import enum
import json

import numpy as np
import pytest

from flopledger.core.models import MEGATRON_MODEL_ARGUMENTS
from flopledger_sdk import _flight, _rows
from flopledger_sdk._model import describe_model, token_ids
from flopledger_sdk._place import find_place, labels

SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_PROCID": "3",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_LOCALID": "1",
}
TORCHRUN = {"RANK": "25", "WORLD_SIZE": "32", "LOCAL_RANK": "1", "TORCHELASTIC_RESTART_COUNT": "2"}
POD = "k8s.namespace.name=ml,k8s.job.name=llama,k8s.job.uid=0a1b2c3d-4e5f,k8s.node.name=gpu-7"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {"rank": 0, "world_size": None, "job": "", "gpu_index": None}),
        (SRUN | {"SLURMD_NODENAME": "n3"}, {"rank": 3, "world_size": 4, "job": "77", "host": "n3"}),
        # One torchrun for each of Slurm's tasks.
        (
            SRUN | TORCHRUN | {"SLURM_RESTART_COUNT": "1", "CUDA_VISIBLE_DEVICES": "4,5"},
            {"rank": 25, "world_size": 32, "attempt": "1.2", "gpu_index": 5},
        ),
        (SRUN | {"CUDA_VISIBLE_DEVICES": "6"}, {"gpu_index": 6}),
        (SRUN | {"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}, {"gpu_index": None}),
        # A batch script with no srun.
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, {"rank": 0, "world_size": None}),
        (SRUN | {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "7"}, {"job": "70_7"}),
        (
            SRUN | {"OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_SIZE": "16"},
            {"rank": 9, "world_size": 16},
        ),
        ({"PMI_RANK": "2", "PMI_SIZE": "8", "MPI_LOCALRANKID": "2"}, {"rank": 2, "local_rank": 2}),
        (
            {"JOB_COMPLETION_INDEX": "5", "OTEL_RESOURCE_ATTRIBUTES": POD},
            {"rank": 5, "job": "ml/llama-0a1b2c3d", "host": "gpu-7"},
        ),
        ({"RANK": "-1", "WORLD_SIZE": "many", "NODE_NAME": "gpu-2"}, {"rank": 0, "host": "gpu-2"}),
    ],
)
def test_the_place_comes_from_the_innermost_launcher(environment, expected):
    place = vars(find_place(environment))
    assert {name: place[name] for name in expected} == expected


def test_labels_come_from_the_resource_attributes():
    stated = {"OTEL_RESOURCE_ATTRIBUTES": "a=b, flopledger.team=large%2C%20models,flopledger.user="}
    assert labels(stated | {"SLURM_JOB_USER": "u1"}) == {"user": "u1", "team": "large, models"}


def test_a_model_is_a_name_a_path_a_mapping_or_an_object(tmp_path):
    config = {"model_type": "llama", "hidden_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    noisy = config | {"dtype": np.float32, "id2label": dict.fromkeys(range(9999), "x")}
    holder = argparse.Namespace(config=argparse.Namespace(**noisy))
    for given in (tmp_path, str(tmp_path / "config.json"), noisy, holder):
        assert describe_model(given) == {"model_config": config}
    assert describe_model("llama3-8b") == {"model": "llama3-8b"}


def test_megatron_gives_all_that_is_counted_and_no_path_or_key():
    arguments = dict.fromkeys(MEGATRON_MODEL_ARGUMENTS, 1)
    private = {"data_path": "/secret", "wandb_entity": "secret", "save": "/secret"}
    kind = enum.Enum("ModelType", "encoder_or_decoder").encoder_or_decoder
    described = describe_model(argparse.Namespace(**arguments, **private, model_type=kind))
    assert described["megatron_arguments"].keys() == MEGATRON_MODEL_ARGUMENTS


def test_token_ids_are_a_matrix_of_integers():
    ids = np.zeros((2, 9), np.int64)
    for batch in (ids, (ids, None), {"input_ids": ids}, ({"input": ids}, ids)):
        assert token_ids(batch) is ids
    for batch in (np.zeros((2, 9)), np.zeros(9, np.int64), [], {}, "text", None):
        assert token_ids(batch) is None


@pytest.mark.parametrize("world_size", [4, 256, 1000, 16_384, 100_000])
def test_a_jobs_volume_does_not_grow_with_its_size(world_size):
    ranks = range(world_size)
    timeline = sum(_rows.is_timeline(rank, world_size) for rank in ranks)
    assert timeline + (world_size - timeline) / _rows.block_steps(world_size) <= 260
    assert sum(1 / _rows.send_period_s(rank, world_size) for rank in ranks) <= 102
    entries = world_size * _flight.entries_per_read(world_size)
    assert entries / _flight.read_period_s(world_size, 2000) <= 5000
