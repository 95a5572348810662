"""The command with closed standard streams, with signals during imports, and with insufficient memory."""

import subprocess
import sys

import pytest
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

CUBE_SHAPE = (8, 24, 24)
SIGINT_EXIT_STATUS = 130
OUT_OF_MEMORY_ERROR = "error: out of memory. Free memory, or use fewer --threads.\n"
# Usage: MODULE FUNCTION ARGUMENTS... Runs the command, and calls FUNCTION when the import of MODULE starts.
FAULT_INJECTION_SCRIPT = """
import signal, sys

def raise_sigint():
    signal.raise_signal(signal.SIGINT)

def raise_sigint_in_extension_import():
    try:
        raise_sigint()
    except BaseException as error:
        raise ImportError("initialization failed") from error

def raise_and_discard_sigint():
    try:
        raise_sigint()
    except BaseException:
        pass

def raise_sigint_after_discarded_sigint():
    raise_and_discard_sigint()
    raise_sigint()

def raise_sigint_in_finalizer_and_again():
    type("Finalized", (), {"__del__": lambda self: raise_sigint()})()
    raise_sigint()

def raise_sigint_during_cleanup():
    try:
        raise_sigint()
    finally:
        raise_sigint()
        print("cleaned up")

def exhaust_memory():
    bytearray(2**60)

def exhaust_threads():
    raise RuntimeError("can't start new thread")

module_name = sys.argv.pop(1)
inject_fault = globals()[sys.argv.pop(1)]

def handle_audit_event(event, arguments):
    if event == "import" and arguments[0] == module_name:
        inject_fault()

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(handle_audit_event)
from hsiclean.cli.main import main
main()
"""


@pytest.fixture
def input_path(tmp_path):
    return save_cube(tmp_path / "in.tif", add_gaussian_noise(create_clean_scene(*CUBE_SHAPE)))


def run_denoise_with_fault(directory, module_name, fault):
    command = [sys.executable, "-c", FAULT_INJECTION_SCRIPT, module_name, fault, "denoise", "in.tif", "out.tif"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("module_name", "fault", "expected_status", "expected_stdout", "expected_stderr"),
    [
        ("typer", "raise_sigint", SIGINT_EXIT_STATUS, "", ""),
        ("numpy", "raise_sigint", SIGINT_EXIT_STATUS, "", ""),
        ("onnxruntime", "raise_sigint_in_extension_import", SIGINT_EXIT_STATUS, "", ""),
        ("numpy", "raise_sigint_after_discarded_sigint", SIGINT_EXIT_STATUS, "", ""),
        ("numpy", "raise_sigint_during_cleanup", SIGINT_EXIT_STATUS, "cleaned up\n", ""),
        ("numpy", "exhaust_memory", 1, "", OUT_OF_MEMORY_ERROR),
        ("numpy", "exhaust_threads", 1, "", OUT_OF_MEMORY_ERROR),
    ],
)
def test_fault_during_import_exits_without_traceback_or_output(
    tmp_path, input_path, module_name, fault, expected_status, expected_stdout, expected_stderr
):
    process = run_denoise_with_fault(tmp_path, module_name, fault)
    assert (process.returncode, process.stdout, process.stderr) == (expected_status, expected_stdout, expected_stderr)
    assert list(tmp_path.iterdir()) == [input_path]


def test_second_sigint_stops_command_after_finalizer_discards_first(tmp_path, input_path):
    process = run_denoise_with_fault(tmp_path, "numpy", "raise_sigint_in_finalizer_and_again")
    assert process.returncode == SIGINT_EXIT_STATUS
    assert list(tmp_path.iterdir()) == [input_path]


def test_discarded_sigint_sets_exit_status_and_leaves_only_complete_output(tmp_path, input_path):
    process = run_denoise_with_fault(tmp_path, "numpy", "raise_and_discard_sigint")
    assert process.returncode == SIGINT_EXIT_STATUS
    assert {path.name for path in tmp_path.iterdir()} == {"in.tif", "out.tif"}
    assert load_cube(tmp_path / "out.tif")[0].shape == CUBE_SHAPE


@pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and /dev/full")
@pytest.mark.parametrize("redirections", ["2>&-", "<&- >&- 2>&-", "2>/dev/full"])
@pytest.mark.parametrize("arguments", [("denoise", "in.tif", "out/in.tif"), ("batch", "in.tif", "--out-dir", "out")])
def test_command_succeeds_with_closed_or_full_stderr(hsiclean, tmp_path, input_path, arguments, redirections):
    (tmp_path / "out").mkdir()
    command = ["sh", "-c", f'"$@" {redirections}', "sh", *hsiclean.command, *arguments]
    assert subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout == b""
    assert load_cube(tmp_path / "out/in.tif")[0].shape == CUBE_SHAPE
