"""tokenmill as users install it, and `init`."""

import os
import shutil
import sys
import tomllib
import zipfile

import pytest

from staging import FLAGS, make_bundle
from support import BIN, ROOT, read_summary, run, snakemake, tokenmill


def test_init_writes_a_config_and_a_profile_and_overwrites_nothing(tmp_path):
    tokenmill("init", tmp_path, "--recipe", "files")
    assert (tmp_path / "config/config.yaml").read_text() == (ROOT / "config/files.yaml").read_text()
    profile = tmp_path / "profiles/slurm/profile.yaml"
    assert "slurm_account" in profile.read_text()
    assert "exists already" in tokenmill("init", tmp_path, status=2).stderr
    assert "name: my-run" in (tmp_path / "config/config.yaml").read_text()


def test_plain_snakemake_works_in_a_folder_from_init(tmp_path, answer):
    tokenmill("init", tmp_path)
    answer("sinfo", "main* 8000 infinite 4")
    done = run(
        BIN / "snakemake",
        "-n",
        "--config",
        "publish={nodes: null}",
        "--profile",
        "slurm",
        cwd=tmp_path,
    )
    assert "profiles/default" in done.output and "rule run_steps:" in done.output


def test_the_layout_meets_the_snakemake_catalogs_rules():
    needed = ["workflow/Snakefile", "config/README.md", ".snakemake-workflow-catalog.yml"]
    assert all((ROOT / name).is_file() for name in needed)
    assert {path.suffix for path in ROOT.glob("workflow/rules/*")} == {".smk"}
    assert "snakemake" in (ROOT / "README.md").read_text().lower()


@pytest.mark.install
def test_a_wheel_and_a_git_url_run_the_demo_beside_transformers(tmp_path):
    # uv finds a site's own certificates only when told to.
    uv = {"env": {"UV_SYSTEM_CERTS": "1"}, "cwd": tmp_path}
    run(BIN / "uv", "build", "--out-dir", tmp_path, ROOT, **uv)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    for name in "profiles/slurm/profile.yaml", "envs/tokenmill.yaml", "workflow/report/data.rst":
        assert f"tokenmill/_bundle/{name}" in names

    python = os.environ.get("TOKENMILL_TEST_PYTHON", sys.executable)
    run(BIN / "uv", "venv", "--python", python, "env", **uv)
    install = [BIN / "uv", "pip", "install", "--python", "env/bin/python"]
    run(*install, wheel, "transformers==4.57.*", **uv)
    installed, writable = tmp_path / "env/bin/tokenmill", {"PYTHONDONTWRITEBYTECODE": ""}
    (empty := tmp_path / "empty").mkdir()
    assert "Flags for gpt" in run(installed, "run", cwd=empty, env=writable).stdout

    run(*install, "--reinstall-package", "tokenmill", f"git+{ROOT.as_uri()}", **uv)
    again = run(installed, "run", "prepare", "-n", "--profile", "slurm", cwd=empty, env=writable)
    assert "_bundle/profiles/slurm" in again.stderr and "Nothing to be done" in again.output


@pytest.mark.install
def test_a_light_install_stages_launches_and_reads(tmp_path, model):
    uv = {"env": {"UV_SYSTEM_CERTS": "1"}, "cwd": tmp_path}
    run(BIN / "uv", "venv", "--python", sys.executable, "env", **uv)
    install = [BIN / "uv", "pip", "install", "--python", "env/bin/python"]
    needs = "--requirement", ROOT / "envs/trainer.txt"
    run(*install, "--dry-run", *needs, "mosaicml-streaming>=0.13", **uv)
    run(*install, *needs, "numpy<2.2", **uv)  # As mosaicml-streaming asks.
    run(*install, "--no-deps", ROOT, **uv)
    assert not [*tmp_path.glob("env/lib/*/*/pyarrow"), *tmp_path.glob("env/lib/*/*/snakemake")]

    light, where = tmp_path / "env/bin/tokenmill", ("--scratch", tmp_path / "scratch")
    order = {"length": 32, "phases": [{"tokens": 160 * 32, "mix": {"a": 1, "b": 1}}]}
    longer = *FLAGS, "--train-iters", "30", "--save", tmp_path / "saved"  # It needs a new cache.
    for name, more in ("plain", {}), ("ordered", {"order": order}):
        bundle = make_bundle(tmp_path, model, name=name, **more)
        assert "--data-cache-path" in run(light, "stage", bundle, *where).stdout
        assert (
            "--data-cache-path" in run(light, "exec", bundle, *where, "--", "echo", *longer).stdout
        )
    code = f"import tokenmill; print(len(tokenmill.rows({str(bundle)!r})[5]['input_ids']))"
    assert run(light.with_name("python"), "-c", code).stdout.split() == ["32"]
    for command in "run", "plan":
        assert "a light install lacks" in run(light, command, cwd=tmp_path, status=1).stderr


def test_the_light_install_asks_for_the_same_versions():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set((ROOT / "envs/trainer.txt").read_text().splitlines()[1:]) < set(needed)


@pytest.mark.conda
def test_jobs_run_in_the_conda_environment(tmp_path):
    assert shutil.which("conda"), "conda is not on PATH"
    done = snakemake(tmp_path, "--sdm", "conda", "--printshellcmds", timeout=1800)
    assert (
        "Activating conda environment" in done.output
        and sys.executable not in done.output.split("Job stats")[1]
    )
    assert read_summary(tmp_path, "demo")["splits"]["train"]["code"]["tokens"] > 0
