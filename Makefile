PYTHON ?= python3
BIN := .venv/bin
SAMPLES ?= ../shared/samples
# Any Llama-like SentencePiece model will do; without one, only GPT-2 is measured.
SENTENCEPIECE ?= $(SAMPLES)/tokenizer/tokenizer.model.v1
# The releases of megatron-core that `test-releases` runs.
RELEASES ?= $(shell sed -n 's/^megatron-core==\(0\.[0-9]*\).*/\1/p' envs/releases.txt)
NEWEST := $(shell sed -n '$$s/^megatron-core==\(0\.[0-9]*\).*/\1/p' envs/releases.txt)
UNPACK := $(BIN)/pip install --quiet --no-deps --no-compile --ignore-requires-python

.PHONY: demo test test-all test-slow test-oracle test-releases test-cluster test-cluster-22.05 \
	test-conda lint bench chaos schema pins

demo: .venv/ready
	$(BIN)/tokenmill run

test: .venv/ready
	$(BIN)/pytest -n auto --dist worksteal

test-all: test test-slow test-oracle test-releases test-cluster

test-slow: .venv/ready
	$(BIN)/pytest -n auto --dist worksteal -m slow

test-oracle: .venv/ready .venv-oracle/ready .venv-tokenizers1/ready .venv-transformers5/ready
	$(BIN)/pytest -n auto --dist loadfile -m 'oracle or hub or install'
	PYTHONPATH=.venv-tokenizers1 $(BIN)/pytest -m hub tests/tokenizer/test_hub_tokenizers.py

test-releases: .venv/ready .venv-oracle/ready $(RELEASES:%=.venv-releases/%/ready) \
		.venv-releases/$(NEWEST)/ready .venv-releases/bridge/ready
	RELEASES='$(RELEASES)' $(BIN)/pytest -m releases tests/oracle

test-cluster: .venv/ready .venv-oracle/ready .slurm/ready
	SLURM_ROOT=$(CURDIR)/.slurm $(BIN)/pytest -m cluster

# This needs Debian 12's slurmctld, slurmd and slurm-client.
test-cluster-22.05: .venv/ready .venv-oracle/ready
	SLURM_ROOT= $(BIN)/pytest -m cluster

test-conda: .venv/ready
	$(BIN)/pytest -m conda

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint

bench: BIN := .venv-default/bin
bench: .venv-default/ready .venv-oracle/ready .venv-peers/ready .bench/corpus/MANIFEST.json
	$(BIN)/python scripts/benchmarks/tokenizing.py .bench/corpus \
		--sentencepiece $(SENTENCEPIECE) --peers .venv-peers/bin/python
	$(BIN)/python scripts/benchmarks/curating.py .bench/corpus --peers .venv-peers/bin/python
	$(BIN)/python scripts/benchmarks/agreement.py $(SAMPLES)
	$(BIN)/python scripts/benchmarks/recipes.py $(SAMPLES) .venv-peers/bin/python
	$(BIN)/python scripts/benchmarks/answers.py $(SAMPLES)
	$(BIN)/python scripts/benchmarks/sampling.py
	$(BIN)/python scripts/benchmarks/ordering.py .bench/corpus
	$(BIN)/python scripts/benchmarks/loading.py .bench/corpus
	$(BIN)/python scripts/benchmarks/index.py
	$(BIN)/python scripts/benchmarks/stage.py
	$(BIN)/python scripts/benchmarks/resuming.py
	$(BIN)/python scripts/benchmarks/scale.py
	$(BIN)/python scripts/benchmarks/scaling.py .bench/scaling
	$(BIN)/python scripts/benchmarks/jobs.py
	$(BIN)/python scripts/benchmarks/resources.py

chaos: .venv/ready
	$(BIN)/python scripts/benchmarks/chaos.py
	$(BIN)/python scripts/benchmarks/chaos.py --config order
	$(BIN)/python scripts/benchmarks/chaos.py --config spread --faults 240
	$(BIN)/python scripts/benchmarks/chaos.py --config rounds --faults 60

schema: .venv/ready
	$(BIN)/python -c 'from tokenmill.config.load import config_schema as s; print(s(), end="")' \
		> workflow/schemas/config.schema.yaml

pins: .venv/ready
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev --output-file envs/requirements.txt

# pip compiles bytecode as it installs. Every job starts Python, so the package's is compiled too.
.venv/ready: envs/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --requirement envs/requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q scripts/tokenmill
	touch $@

.venv-oracle/ready: envs/oracle.txt envs/readers.txt
	$(PYTHON) -m venv .venv-oracle
	.venv-oracle/bin/pip install --quiet --requirement envs/oracle.txt
	.venv-oracle/bin/pip install --quiet --no-deps --requirement envs/readers.txt
	touch $@

.venv-tokenizers1/ready: | .venv/ready
	$(BIN)/pip install --quiet --no-deps --target .venv-tokenizers1 tokenizers==1.0.0
	touch $@

.venv-transformers5/ready: envs/transformers5.txt | .venv/ready
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

# From 0.17, pip lists the wheels only for Python 3.12. tests/oracle/mcore_wheel.py runs them on 3.11.
.venv-releases/0.%/ready: envs/releases.txt | .venv/ready
	rm -rf $(@D)
	$(UNPACK) --target $(@D) --only-binary :all: \
		--python-version $$([ $* -lt 17 ] && echo 3.11 || echo 3.12) $$(grep '==0\.$*\.' $<)
	touch $@

.venv-releases/bridge/ready: envs/bridge.txt | .venv/ready
	rm -rf $(@D)
	$(UNPACK) --target $(@D) --requirement $<
	touch $@

# Figures are measured on what a plain `pip install` gives, not on the pinned versions.
.venv-default/ready: pyproject.toml
	$(PYTHON) -m venv .venv-default
	.venv-default/bin/pip install --quiet --editable ".[language]"
	.venv-default/bin/python -m compileall -q scripts/tokenmill
	touch $@

.slurm/ready: tests/cluster/get-slurm.sh
	rm -rf $(@D)
	$< $(@D) forky
	touch $@

.venv-peers/ready: envs/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-deps --requirement envs/peers.txt
	touch $@

.bench/corpus/MANIFEST.json:
	$(PYTHON) scripts/benchmarks/make_corpus.py .bench/packages .bench/corpus
