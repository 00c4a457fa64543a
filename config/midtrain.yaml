# Quality buckets, an anneal on the best of them, and chats. docs/recipes.md walks through it.
name: midtrain

tokenizer:
  source: HuggingFaceTB/SmolLM2-135M-Instruct # it has a chat template
  eos_token: <|endoftext|> # its own EOS ends each turn of a chat

sources:
  web:
    files: [data/web] # records with `text`, `topic` and `score`
    edit: [pii]
    group_by:
      topic: {} # a group for each value
      score: {quantiles: 4} # buckets 0 to 3 within each topic, of equal tokens
    upsample: {"*/0": 0, "*/3": 2} # leave out the worst, and draw the best twice as often
    max_epochs: 4
  chat:
    files: [data/chat] # records with `messages` or `conversations`
    chat: {loss: assistant} # for Megatron, which takes no mask: `chat: true`
    max_epochs: 2

sample:
  dedup: near
  holdout: {valid: 0.01}

order:
  length: 2048
  phases:
    - {name: main, tokens: 900M, mix: {web: 1}}
    - {name: anneal, tokens: 100M, mix: {"web/*/3": 0.6, chat: 0.4}}

export: {flat: true} # with a mask beside each file. tokenmill.rows needs no export
