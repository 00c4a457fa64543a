# What jobs need under `--sdm conda`. The head needs the whole package: `pip install .`
channels:
  - conda-forge
dependencies:
  - python=3.13
  - backports.zstd
  - fsspec
  - huggingface_hub>=1
  - jinja2
  - msgspec>=0.22
  - numba>=0.61
  - numpy>=2
  - psutil
  - pyarrow>=21
  - python-isal
  - python-xxhash
  - pyyaml
  - requests
  - rich
  - tenacity
  - tokenizers>=0.22
  - pip
  - pip: # conda-forge lacks these, or these versions
      - fastokens==0.3.5
      - gigatoken==0.10.0
      - py3langid==0.4.0
      - sentencepiece>=0.2.3
      - sentencex==1.0.32
