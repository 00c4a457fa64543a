# Raw files -> attributes beside each shard -> verdicts by threshold -> near-duplicates.


rule annotate_shards:
    input:
        RUN.inputs("annotate/{batch}"),
    output:
        RUN.marker("annotate/{batch}"),
    log:
        RUN.log("annotate/{batch}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("annotate/{batch}"),
        runtime=NEEDS.time("annotate/{batch}"),
    params:
        job=RUN.job,
        settings=RUN.settings("annotate/{batch}"),
    shell:
        "{params.job:q} annotate {wildcards.batch:q} 2> {log:q}"


rule gate_attributes:
    input:
        RUN.inputs("attributes"),
    output:
        RUN.marker("attributes"),
    log:
        RUN.log("attributes"),
    retries: 0
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
        settings=RUN.settings("attributes"),
    shell:
        "{params.job:q} attributes 2> {log:q}"


rule screen_documents:
    input:
        RUN.inputs("screen/{batch}"),
    output:
        RUN.marker("screen/{batch}"),
    log:
        RUN.log("screen/{batch}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("screen/{batch}"),
        runtime=NEEDS.time("screen/{batch}"),
    params:
        job=RUN.job,
        settings=RUN.settings("screen/{batch}"),
    shell:
        "{params.job:q} screen {wildcards.batch:q} 2> {log:q}"


rule find_near_duplicates:
    input:
        RUN.inputs("near/{number}"),
    output:
        RUN.marker("near/{number}"),
    log:
        RUN.log("near/{number}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("near/{number}"),
        runtime=NEEDS.time("near/{number}"),
    params:
        job=RUN.job,
        settings=RUN.settings("near/{number}"),
    shell:
        "{params.job:q} near {wildcards.number:q} 2> {log:q}"
