"""Print what transformers and tiktoken make of some texts: encode_texts.py JOBS.json"""

import json
import sys
from base64 import b64decode
from pathlib import Path

import tiktoken
from tiktoken_ext import openai_public
from transformers import AutoTokenizer


def by_transformers(folder, texts, save_to=None):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if save_to:
        tokenizer.save_pretrained(save_to)
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return {"ids": ids, "eos": tokenizer.eos_token_id or tokenizer.sep_token_id}


def by_tiktoken(path, pattern, texts):
    lines = Path(path).read_text().splitlines()
    ranks = {b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    if hasattr(openai_public, pattern):
        # This takes the makers' own pattern, without the download of their ranks.
        openai_public.load_tiktoken_bpe = lambda *_, **__: ranks
        pattern = getattr(openai_public, pattern)()["pat_str"]
    encoding = tiktoken.Encoding("t", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return {"ids": list(map(encoding.encode_ordinary, texts))}


jobs = json.loads(Path(sys.argv[1]).read_text())
results = {
    name: (by_tiktoken if "pattern" in job else by_transformers)(**job)
    for name, job in jobs.items()
}
print(json.dumps(results))
