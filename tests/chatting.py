"""A tokenizer with chat markers, some templates, and chats that try them."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from support import make_texts

TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n"
PROMPT = "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    "plain": TURNS + "{{ m.content }}<|end|>\n" + PROMPT,
    "trimmed": "{{ bos_token }}" + TURNS + "{{ m.content | trim }}<|end|>" + PROMPT,
    "blocks": TURNS + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}" + PROMPT,
    "no prompt": TURNS + "{{ m.content }}<|end|>\n{% endfor %}{{ eos_token }}",
    # As Qwen3's, this one adds to the last answer alone.
    "rewrites": TURNS + "{% if loop.last and m.role == 'assistant' %}(thought){% endif %}"
    "{{ m.content }}<|end|>\n" + PROMPT,
}


def write_tokenizer(folder, metaspace=False):
    tokenizer = Tokenizer(models.BPE())
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(make_texts(50), trainer)
    end = AddedToken("<|end|>", rstrip=metaspace, special=True)
    tokenizer.add_special_tokens(["<s>", "</s>", "<|start|>", end])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATES["plain"])
    return tokenizer


def make_chats(count, seed=0):
    texts = iter(make_texts(5 * count, seed, words=(2, 12)))
    roles = ["system", "user", "assistant", "user", "assistant"]
    cuts = (slice(n % 2, 3 if n % 3 else 5) for n in range(count))
    return [[{"role": role, "content": next(texts)} for role in roles[cut]] for cut in cuts]
