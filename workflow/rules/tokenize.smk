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
        mem_mb=NEEDS.memory("train_tokenizer"),
        runtime=NEEDS.time("train_tokenizer"),
    params:
        job=RUN.job,
    shell:
        "{params.job:q} train_tokenizer 2> {log:q}"


rule tokenize_shard:
    input:
        RUN.inputs("tokenize/{shard}"),
    output:
        RUN.shard("{shard}"),
    log:
        RUN.log("tokenize/{shard}"),
    conda:
        ENVIRONMENT
    threads: 1
    resources:
        mem_mb=NEEDS.memory("tokenize/{shard}"),
        runtime=NEEDS.time("tokenize/{shard}"),
    params:
        job=RUN.job,
        stamp=RUN.shard_stamp,
    shell:
        "{params.job:q} tokenize {wildcards.shard:q} {threads} 2> {log:q}"


# Past `shards.max_jobs`, neighbours share a job. Its shards are not its outputs, since Snakemake
# would delete them all if one failed. What is set for tokenize_shard holds here too.
rule tokenize_shards:
    input:
        RUN.inputs("tokenize_shards/{number}"),
    output:
        RUN.marker("tokenize_shards/{number}"),
    log:
        RUN.log("tokenize_shards/{number}"),
    conda:
        ENVIRONMENT
    threads: 1
    resources:
        mem_mb=NEEDS.memory("tokenize_shards/{number}"),
        runtime=NEEDS.time("tokenize_shards/{number}"),
    params:
        job=RUN.job,
    shell:
        "{params.job:q} tokenize_shards {wildcards.number:q} {threads} 2> {log:q}"
