"""A peer's work on one file, on one worker: peers.py datatrove|datasets|curate IN TOKENIZER.json"""

import os
import sys
import tempfile

os.environ.update(RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")
peer, path, tokenizer = sys.argv[1:]

with tempfile.TemporaryDirectory() as folder:
    if peer == "curate":
        from datatrove.pipeline import filters
        from datatrove.pipeline.dedup import MinhashConfig, MinhashDedupSignature
        from datatrove.pipeline.readers import JsonlReader
        from datatrove.utils.hashing import HashConfig

        reader = JsonlReader(os.path.dirname(path), glob_pattern=os.path.basename(path))
        documents = list(reader.run())
        for name in "GopherRepetitionFilter", "GopherQualityFilter", "FineWebQualityFilter":
            list(map(getattr(filters, name)().filter, documents))
        config = MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))  # FineWeb used this hash.
        MinhashDedupSignature(folder, config).run(documents)
    elif peer == "datatrove":
        from datatrove.executor import LocalPipelineExecutor
        from datatrove.pipeline.readers import JsonlReader
        from datatrove.pipeline.tokens import DocumentTokenizer

        reader = JsonlReader(os.path.dirname(path), glob_pattern=os.path.basename(path))
        writer = DocumentTokenizer(
            folder,
            tokenizer_name_or_path=tokenizer,
            eos_token="<|endoftext|>",
            shuffle_documents=False,
        )
        LocalPipelineExecutor([reader, writer], tasks=1, logging_dir=f"{folder}/logs").run()
    else:
        import datasets
        import tokenizers

        encode = tokenizers.Tokenizer.from_file(tokenizer).encode_batch
        data = datasets.Dataset.from_json(path, cache_dir=folder)
        data.map(
            lambda rows: {"ids": [found.ids for found in encode(rows["text"])]},
            batched=True,
            remove_columns=data.column_names,
        )
