"""The manual's commands run, its links lead somewhere, and it quotes real messages."""

import gzip
import json
import re
import shlex
import shutil

import pytest
import yaml

from support import BIN, ROOT, make_texts, read_summary, run, tokenmill, write_config, write_jsonl

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "config/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tokenmill ")]


@pytest.mark.slow
def test_the_c4_tutorial_runs_on_a_local_file(tmp_path, model):
    init, *rest = commands("docs/c4-on-slurm.md")
    tokenmill(*init, cwd=tmp_path)
    config = yaml.safe_load((tmp_path / "config/config.yaml").read_text())
    write_jsonl(tmp_path / "c4.jsonl", make_texts(3000))
    config["tokenizer"]["source"], config["publish"]["scratch"] = model, "scratch"
    config["sources"]["c4"] = {"files": "c4.jsonl", "max_files": "auto"}
    config["trainers"]["gpt"]["args"] += " --seq-length 32 --global-batch-size 4 --train-iters 20"
    write_config(tmp_path, config)
    # The cluster tests cover the profile.
    outputs = [
        tokenmill(*[w for w in words if w not in ("--profile", "slurm")], cwd=tmp_path)
        for words in rest
    ]
    assert "Shards: 1 done" in outputs[-2].stdout
    assert "train sample 44\n  c4: c4.jsonl, line " in outputs[-1].stdout


@pytest.mark.slow
def test_the_cepe_tutorial_runs(tmp_path, model):
    write_config(tmp_path, yaml.safe_load(blocks("docs/cepe.md", "yaml")[0]))
    shutil.copy(model, tmp_path / "tokenizer.model")
    plain = write_jsonl(tmp_path / "data/plain", make_texts(300, words=(100, 200)))
    (tmp_path / "data/c4-train.json.gz").write_bytes(gzip.compress(plain.read_bytes()))
    staged = [tokenmill(*words, cwd=tmp_path) for words in commands("docs/cepe.md")][-1]
    index = json.loads((tmp_path / shlex.split(staged.stdout)[1] / "c4-rp/index.json").read_text())
    assert index["shards"][0]["samples"] == 100


@pytest.mark.slow
def test_the_readme_leads_to_a_users_own_data(tmp_path, model):
    write_jsonl(tmp_path / "mine/data/a.jsonl", make_texts(400))
    script = next(block for block in blocks("README.md", "sh") if "tokenmill init" in block)
    offline = script.replace(
        "tokenmill run", f"tokenmill run --config 'tokenizer={{source: {model}}}'"
    )
    offline = "\n".join(
        line for line in offline.splitlines() if not line.startswith(("source", "tokenmill p"))
    )
    run("bash", "-ec", f'PATH="{BIN}:$PATH"\n{offline}', cwd=tmp_path)
    assert read_summary(tmp_path / "mine", "my-run")["sources"]["mine"]["documents"] == 400


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_troubleshooting_quotes_messages_that_the_code_has():
    source = "".join(path.read_text() for path in ROOT.glob("scripts/tokenmill/**/*.py"))
    joined = re.sub(r'"\n\s+f?"', "", source)
    ours = (ROOT / "docs/troubleshooting.md").read_text().split("## Errors from tokenmill")[1]
    quoted = re.findall(r"(?m)^\| `(.+?)`", ours)
    assert len(quoted) > 5 and [text for text in quoted if text not in joined] == []
