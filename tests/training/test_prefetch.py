"""Batches that worker processes create ahead of the training step."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from cubes import create_clean_scene

from hsiclean.denoisers.dibd.network import Dibd
from hsiclean.errors import TrainingError
from hsiclean.training.corpus import Corpus, Source
from hsiclean.training.dibd.batches import BatchGenerator, draw_scene
from hsiclean.training.dibd.loop import Trainer, TrainingData
from hsiclean.training.dibd.prefetch import BatchPrefetcher
from hsiclean.training.dibd.presets import PRESETS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="batches are prefetched only on Linux")
PRESET = replace(PRESETS["dibd-fast"], steps=6, batch_size=3, patch_size=16)
CORPUS = Corpus([Source.from_array("clean", create_clean_scene(16, 40, 40))])
# Only a GPU gets workers, so the command is patched to use them on a CPU.
COMMAND_WITH_WORKERS = """
from hsiclean.cli.main import main
from hsiclean.training.dibd import job
job.count_loader_workers = lambda device, threads: 2
main()
"""


def create_generator(corpus=CORPUS):
    return BatchGenerator(partial(draw_scene, corpus, PRESET), PRESET, seed=0, worker_count=2)


def create_trainer(output_directory, preset=PRESET, **options):
    torch.set_num_threads(1)
    network = Dibd(preset.create_architecture())
    return Trainer(network, preset, TrainingData(CORPUS), output_directory, worker_count=2, **options)


def get_child_processes():
    return set(psutil.Process().children())


def test_prefetched_batches_equal_sequential_batches_from_any_step():
    sequential = create_generator()
    with BatchPrefetcher(create_generator()) as prefetcher:
        for step in range(3, 14):
            stage = "blind" if step < 10 else "complex"
            batches = prefetcher.get_batch(step, stage), sequential.get_batch(step, stage)
            for actual, expected in zip(*batches, strict=True):
                # Workers use one BLAS thread, which can change the float32 rounding of values of up to 1000.
                np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_workers_share_no_scenes():
    generator = create_generator()
    checksums = []
    for step in range(2):
        generator.get_batch(step, "blind")
        checksums.append({scene.network_input.values.sum() for scene in generator.pool.values()})
    assert not checksums[0] & checksums[1]


def test_workers_exit_when_training_ends(tmp_path):
    other_processes = get_child_processes()
    worker_counts = []
    trainer = create_trainer(tmp_path)
    trainer.on_step = lambda *_: worker_counts.append(len(get_child_processes() - other_processes))
    trainer.train()
    assert worker_counts == [2] * PRESET.steps
    assert not get_child_processes() - other_processes


def test_killed_worker_raises_error_with_remedy(tmp_path):
    other_processes = get_child_processes()

    def terminate_one_worker(*_):
        for worker in list(get_child_processes() - other_processes)[:1]:
            worker.kill()

    trainer = create_trainer(tmp_path, replace(PRESET, steps=50), stages=["blind"], on_step=terminate_one_worker)
    with pytest.raises(TrainingError, match="--threads"):
        trainer.train()


def test_worker_error_has_one_line_message():
    constant_corpus = Corpus([Source.from_array("constant", np.ones((8, 20, 20)))])
    with BatchPrefetcher(create_generator(constant_corpus)) as prefetcher, pytest.raises(TrainingError) as failure:
        prefetcher.get_batch(0, "blind")
    assert str(failure.value).startswith("the training cubes have no usable band")
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_process_group_ends_command_without_output(tmp_path, signal_number):
    np.save(tmp_path / "clean.npy", create_clean_scene(16, 40, 40))
    arguments = "train clean.npy --init dibd-fast --out run --batch-size 2 --patch-size 16 --checkpoint-seconds 0"
    arguments += " --threads 1 --minutes 1"
    command = [sys.executable, "-c", COMMAND_WITH_WORKERS, *arguments.split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not (tmp_path / "run/checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal_number)
        _, stderr = process.communicate(timeout=120)
    assert (stderr, process.returncode) == ("", 128 + signal_number)
