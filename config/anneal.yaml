# A main phase on web text, then annealing on mathematics. docs/order.md walks through it.
name: anneal

tokenizer:
  source: openai-community/gpt2 # a .model, tokenizer.json, vocab file, folder or hub id

sources:
  web: {preset: fineweb-edu/10BT, fields: [url]}
  math: {preset: finemath/4plus, max_files: 8, max_epochs: 2}

sample:
  holdout: {valid: {tokens: 5M}} # from each source, and the same in every phase

order: # lengthen the last phase, or add one, and every earlier sample stays as it is
  length: 4096
  phases:
    - {name: main, tokens: 8_388_608_000, mix: {web: 0.95, math: 0.05}} # 8,000 iterations
    - {name: anneal, tokens: 1_048_576_000, mix: {web: 0.5, math: 0.5}} # 1,000 more

trainers:
  gpt:
    kind: megatron-core
    version: "0.16"
    args: >- # paste from the launch script; flags that do not touch data are ignored
      --seq-length 4096 --global-batch-size 256 --train-iters 9000
      --eval-interval 500 --eval-iters 10

publish:
  scratch: /tmp/$USER # each node's own disk; variables expand on the node
  nodes: all
