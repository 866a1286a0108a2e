"""Run diffpost as users do, and make small data for it."""

import os
import socket
import subprocess
import sys

import numpy as np
from dicom_cases import phantom
from typer.testing import CliRunner

from diffpost.cli import app


def diffpost(*arguments, check=True):
    result = subprocess.run([sys.executable, "-m", "diffpost", *map(str, arguments)], capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stderr
    return result


def run(*arguments):
    """In this process, which is quicker; refusals come out as exceptions."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def launch(processes, *arguments):
    """`accelerate launch` with several CPU processes, on the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--multi_gpu --num_processes {processes} --main_process_ip 127.0.0.1 --main_process_port {port}"
    environment = {
        "ACCELERATE_USE_CPU": "true",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "accelerate.commands.launch", *options.split(), *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def write_patients(directory, count=3, side=48):
    directory.mkdir(parents=True)
    for patient in range(count):
        hu = np.roll(phantom(2 + patient, side, side, seed=patient), 6 * patient, 1)
        np.savez(directory / f"patient{patient}.npz", hu=hu)
    return directory
