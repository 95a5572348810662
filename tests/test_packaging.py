"""The declared dependencies, and the wheel when it is installed outside the checkout without extras."""

import ast
import configparser
import os
import re
import shutil
import subprocess
import sys
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parent.parent
BUILD_INPUTS = ("hsiclean", "models", "setup.cfg", "pyproject.toml", "README.md", "LICENSE")


def run_command(*arguments, cwd, status=0, **subprocess_options):
    process = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True, **subprocess_options)
    assert process.returncode == status, process.stderr
    return process


def list_package_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def find_third_party_imports():
    """Return the top-level modules that the package imports from outside itself and the standard library."""
    module_names = set()
    for path in (REPOSITORY_ROOT / "hsiclean").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                module_names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module_names.add(node.module)
    return {name.split(".")[0] for name in module_names} - {"hsiclean", *sys.stdlib_module_names}


def test_imported_libraries_are_declared_with_lower_bounds():
    config = configparser.ConfigParser()
    config.read(REPOSITORY_ROOT / "setup.cfg")
    extras = config["options.extras_require"]
    requirement_blocks = [config["options"]["install_requires"], extras["torch"], extras["dask"], extras["cloud"]]
    requirements = "".join(requirement_blocks).strip().splitlines()
    assert all(">=" in requirement for requirement in requirements)
    declared_distributions = {requirement.split(">=")[0].lower() for requirement in requirements}
    distributions_by_module = packages_distributions()
    undeclared_modules = {
        module_name
        for module_name in find_third_party_imports()
        if declared_distributions.isdisjoint(map(str.lower, distributions_by_module[module_name]))
    }
    assert undeclared_modules == set()


@pytest.fixture
def bin_directory(tmp_path):
    """The `bin` directory of a new virtual environment in which the built wheel is installed."""
    build_directory = tmp_path / "source"
    build_directory.mkdir()
    for name in BUILD_INPUTS:
        copy = shutil.copytree if (REPOSITORY_ROOT / name).is_dir() else shutil.copy
        copy(REPOSITORY_ROOT / name, build_directory / name)
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, cwd=build_directory)
    shutil.rmtree(build_directory)
    venv.create(tmp_path / "env")
    pip_command = (sys.executable, "-m", "pip", "--python", tmp_path / "env")
    run_command(*pip_command, "install", "--no-compile", *tmp_path.glob("*.whl"), cwd=tmp_path)
    return tmp_path / "env/bin"


def test_installed_wheel_runs_readme_examples(bin_directory, tmp_path):
    code_blocks = re.findall(r"```(sh|python)\n(.*?)```", (REPOSITORY_ROOT / "README.md").read_text(), re.DOTALL)
    code_lines = [line for _, code in code_blocks for line in code.splitlines()]
    commands = [line for line in code_lines if line.startswith("hsiclean ") and " = " not in line]
    assert any(command.startswith("hsiclean denoise") for command in commands)
    environment = {**os.environ, "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    for command in commands:
        run_command("sh", "-c", command, cwd=tmp_path, env=environment)
    for language, code in code_blocks:
        if language == "python":
            run_command(bin_directory / "python", "-c", code, cwd=tmp_path, env=environment)
    assert (tmp_path / "out.tif").exists()
    paper_options = ("--model", "dibd-paper", "--network-only", "--crop", 16, "--noise", "g30")
    assert (
        "g30"
        in run_command(
            bin_directory / "hsiclean", "evaluate", "out.tif", *paper_options, cwd=tmp_path, env=environment
        ).stdout
    )

    (package_directory,) = bin_directory.parent.glob("lib/*/site-packages/hsiclean")
    assert list_package_files(package_directory) == list_package_files(REPOSITORY_ROOT / "hsiclean")
    process = run_command(bin_directory / "hsiclean", "train", "in.hdr", "--out", "run", cwd=tmp_path, status=1)
    assert 'pip install ".[torch]"' in process.stderr
