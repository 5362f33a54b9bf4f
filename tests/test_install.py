"""baracuda as users get it: installed in an environment of its own, and run far from the checkout."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from prerequisites import missing

import baracuda as bc
from baracuda import models
from baracuda.cli.model_options import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
MAPPED = ("backends", "paged_kv", "shaders")
PIP = [sys.executable, "-m", "pip"]


def run(*command, status=0, **options):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "BARACUDA"))}
    variables |= options.pop("env", {})
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    probe = [*PIP, "download", "--retries=0", "--no-deps", "--dest", tmp_path_factory.mktemp("probe"), "setuptools"]
    if not shutil.which("git") or subprocess.run(probe, capture_output=True).returncode:
        missing("installing needs git, pip and a package index")
    for name in ("baracuda", *MAPPED):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source archive, so that one is whole too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def install(requirement, tmp_path_factory):
    """Gives a way to run its programs with no compiler on PATH, in a project whose modules have our folders' names."""
    prefix, project = tmp_path_factory.mktemp("venv"), tmp_path_factory.mktemp("project")
    builder = venv.EnvBuilder()
    builder.create(prefix)
    python = Path(builder.ensure_directories(prefix).env_exe)
    run(*PIP, "--python", python, "install", "--no-compile", requirement)
    for name in MAPPED:
        (project / f"{name}.py").write_text("raise SystemExit('a module of the project was imported')")
    options = {"cwd": project, "env": {"PATH": str(python.parent), "PYTHONPATH": str(project)}}
    return lambda program, *words, status=0: run(python.with_name(program), *words, status=status, **options)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{repository.as_uri()}"
    return install(source, tmp_path_factory)


def test_the_wheel_is_pure_and_holds_the_sources_under_one_name(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    expected = {
        Path("baracuda" if folder in MAPPED else "", path.relative_to(ROOT)).as_posix()
        for folder in ("baracuda", *MAPPED)
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".j2", ".typed")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_it_runs_on_the_cpu_with_no_torch_and_no_cuda(installed):
    absent = "import importlib.util as u; print([u.find_spec(name) for name in ('torch', 'cupy', 'cuda')])"
    assert installed("python", "-c", absent).strip() == "[None, None, None]"
    cases = ["--only=merge/pair-f16", "--only=attention/decode-bf16-d128", "--only=kv/*"]
    assert "cases passed on cpu" in installed("baracuda", "check", "--device=cpu", *cases)


def test_it_finds_its_templates(installed, wgpu):
    assert "1 of 1 cases passed" in installed("baracuda", "check", "--device=wgpu", "--only=merge/pair-f16")


def test_what_is_not_installed_is_named(installed):
    assert "baracuda[cuda12] or baracuda[cuda13]" in installed("baracuda", "check", "--device=cuda", status=2)
    assert "baracuda[models]" in installed("baracuda", "generate", "Hello", status=2)


def test_the_models_extra_alone_makes_the_real_model_talk(wheel, tmp_path_factory):
    """Beside transformers, pip is held to older releases of the extra's packages than a user gets."""
    try:
        models.Checkpoint(DEFAULT_MODEL)
    except bc.InvalidInput as error:
        missing(str(error))
    program = install(f"{wheel}[models]", tmp_path_factory)
    assert "The sky is blue" in program(
        "baracuda", "generate", "Why is the sky blue?", "--max-tokens=4", "--device=cpu"
    )
