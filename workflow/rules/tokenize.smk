# Raw files -> shards. The plan watches raw files by size and time, so they are not inputs.


rule train_tokenizer:
    input:
        RUN.inputs("train_tokenizer"),
    output:
        RUN.tokenizer_to_train,
    log:
        RUN.log("train_tokenizer"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.training_mem_mb,
        runtime=NEEDS.runtime(0, minutes=60),
    params:
        job=RUN.job,
    shell:
        "{params.job:q} train 2> {log:q}"


rule tokenize_shard:
    input:
        RUN.inputs("tokenize/{shard}"),
    output:
        RUN.shard("{shard}"),
    log:
        str(RUN.paths.shard_log("{shard}")),
    conda:
        ENVIRONMENT
    threads: 1
    resources:
        mem_mb=NEEDS.mem_mb(600, per_thread=400),
        runtime=NEEDS.shard_runtime,
    params:
        job=RUN.job,
        stamp=RUN.shard_stamp,
    shell:
        "{params.job:q} tokenize {wildcards.shard:q} {threads} 2> {log:q}"
