# FineWeb-Edu's sample of 10 billion tokens, without near duplicates, and with a validation set.
name: fineweb

tokenizer:
  source: openai-community/gpt2 # a .model, tokenizer.json, vocab file, folder or hub id

sources:
  edu:
    preset: fineweb-edu/10BT # or 100BT, 350BT, or a dump such as CC-MAIN-2024-10
    keep: {int_score: {min: 3}} # the educational score, up to 5; raise it for a stricter cut
    fields: [url]

sample:
  dedup: near
  holdout: {valid: {tokens: 10M}}
