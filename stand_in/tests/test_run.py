"""The command that starts a program under the stand-in."""

import sys

import pytest

from commands import run
from simulated import STAND_IN, needs_stand_in

COUNT_DEVICES = """
import ctypes, os, sys, cuda_stand_in, sitecustomize
count = ctypes.c_int()
assert ctypes.CDLL("libcuda.so.1").cudaGetDeviceCount(ctypes.byref(count)) == 0 and "torch" not in sys.modules
is_declared = os.path.isfile(os.environ["C10DPLUG_SIMULATION"])
print(count.value, cuda_stand_in.open_contexts(), sitecustomize.whose, is_declared)
"""


@needs_stand_in
def test_a_program_without_torch_keeps_its_site_module_and_its_status(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("whose = 'mine'")
    program = sys.executable, "-c", COUNT_DEVICES + "sys.exit(7)"
    output = run(*STAND_IN, "--gpus", 4, *program, status=7, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="3,0,1,9,2")
    assert output.splitlines()[-1] == "3 [] mine True"


@needs_stand_in
def test_a_missing_command_is_named():
    assert "cannot run no-such-command" in run(*STAND_IN, "no-such-command", status=1)


@pytest.mark.parametrize(("arguments", "complaint"), [((), "give a command"), (("--gpus", "65", "true"), "0 to 64")])
def test_bad_arguments(arguments, complaint):
    assert complaint in run(*STAND_IN, *arguments, status=2)


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in asks for Linux first")
def test_another_build_of_torch_is_refused(tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    assert "needs a CUDA 13 build of torch" in run(*STAND_IN, "true", status=1, PYTHONPATH=str(tmp_path))
