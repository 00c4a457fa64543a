"""The ids and masks that transformers gives some chats: render_chats.py JOBS.json"""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

found = {}
for name, (source, template, chats) in json.loads(Path(sys.argv[1]).read_text()).items():
    tokenizer, has_blocks = (
        AutoTokenizer.from_pretrained(source),
        "endgeneration" in (template or ""),
    )
    options = {"chat_template": template, "return_assistant_tokens_mask": has_blocks}
    results = [tokenizer.apply_chat_template(c, return_dict=True, **options) for c in chats]
    found[name] = [[each["input_ids"], each.get("assistant_masks")] for each in results]
print(json.dumps(found))
