# Shards -> findings for each batch -> one gate that reports every bad shard at once.


rule scan_shards:
    input:
        RUN.inputs("scan/{batch}"),
    output:
        RUN.marker("scan/{batch}"),
    log:
        RUN.log("scan/{batch}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("scan/{batch}"),
        runtime=NEEDS.time("scan/{batch}"),
    params:
        job=RUN.job,
        settings=RUN.settings("scan/{batch}"),
    shell:
        "{params.job:q} scan {wildcards.batch:q} 2> {log:q}"


# A retry would find the same bad shards.
rule gate_shards:
    input:
        RUN.inputs("check"),
    output:
        RUN.marker("check"),
    log:
        RUN.log("check"),
    retries: 0
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
        settings=RUN.settings("check"),
    shell:
        "{params.job:q} check 2> {log:q}"
