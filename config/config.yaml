# The demo: it needs no network. docs/config.md lists every setting.
name: demo

tokenizer:
  train: {vocab_size: 8000} # or `source:` a .model, tokenizer.json, folder or hub id
  bos: true

sources: # for your own text: `files: ["data/**/*.jsonl.gz"]`
  docs:
    preset: python/docs
    filters: # changing a threshold reads no text again
      gopher_quality: {min_words: 10, min_stop_words: 1, min_alpha_words_ratio: 0.6}
  code: {preset: python/source, fields: [module]}

sample:
  dedup: near
  holdout: {valid: 0.02, test: 0.02}
  max_epochs: 2

order: # omit it, give the sources weights, and the trainer shuffles for itself
  length: 256
  phases:
    - {name: main, tokens: 327_680, mix: {docs: 0.2, code: 0.8}}
    - {name: anneal, tokens: 81_920, mix: {docs: 0.6, code: 0.4}}

trainers:
  gpt:
    kind: megatron-core
    version: "0.16"
    args: >- # as in the launch script; with no tokenizer flags, the staged tokenizer is used
      --seq-length 256 --global-batch-size 16 --train-iters 100
      --eval-interval 50 --eval-iters 2

publish:
  scratch: ${TOKENMILL_SCRATCH:-scratch} # a disk of each node's own, such as /local/$USER
  nodes: all # with `--profile slurm`, every node; without, this machine
