# Fates -> each source's rows -> segments in training order -> order.json.


rule keep_past:
    input:
        RUN.inputs("kept"),
    output:
        RUN.marker("kept"),
    log:
        RUN.log("kept"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("kept"),
        runtime=NEEDS.time("kept"),
    params:
        job=RUN.job,
        settings=RUN.settings("kept"),
    shell:
        "{params.job:q} kept 2> {log:q}"


rule recall_past:
    input:
        RUN.inputs("recall"),
    output:
        RUN.marker("recall"),
    log:
        RUN.log("recall"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("recall"),
        runtime=NEEDS.time("recall"),
    params:
        job=RUN.job,
        settings=RUN.settings("recall"),
    shell:
        "{params.job:q} recall 2> {log:q}"


rule group_documents:
    input:
        RUN.inputs("groups"),
    output:
        RUN.marker("groups"),
    log:
        RUN.log("groups"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("groups"),
        runtime=NEEDS.time("groups"),
    params:
        job=RUN.job,
        settings=RUN.settings("groups"),
    shell:
        "{params.job:q} groups 2> {log:q}"


rule queue_source:
    input:
        RUN.inputs("queue/{source}"),
    output:
        RUN.marker("queue/{source}"),
    log:
        RUN.log("queue/{source}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("queue/{source}"),
        runtime=NEEDS.time("queue/{source}"),
    params:
        job=RUN.job,
        settings=RUN.settings("queue/{source}"),
    shell:
        "{params.job:q} queue {wildcards.source:q} 2> {log:q}"


rule write_segment:
    input:
        RUN.inputs("segment/{row}"),
    output:
        RUN.marker("segment/{row}"),
    log:
        RUN.log("segment/{row}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("segment/{row}"),
        runtime=NEEDS.time("segment/{row}"),
    params:
        job=RUN.job,
        settings=RUN.settings("segment/{row}"),
    shell:
        "{params.job:q} segment {wildcards.row:q} 2> {log:q}"


rule finish_order:
    input:
        RUN.inputs("order"),
    output:
        RUN.marker("order"),
    log:
        RUN.log("order"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("order"),
        runtime=NEEDS.time("order"),
    params:
        job=RUN.job,
        settings=RUN.settings("order"),
    shell:
        "{params.job:q} order 2> {log:q}"
