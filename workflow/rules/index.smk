# Prefixes -> each trainer's index arrays -> the bundle that nodes stage.


rule build_index:
    input:
        RUN.inputs("index/{trainer}"),
    output:
        RUN.marker("index/{trainer}"),
    log:
        RUN.log("index/{trainer}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("index/{trainer}"),
        runtime=NEEDS.time("index/{trainer}"),
    params:
        job=RUN.job,
        settings=RUN.settings("index/{trainer}"),
    shell:
        "{params.job:q} index {wildcards.trainer:q} 2> {log:q}"


rule link_bundle:
    input:
        RUN.inputs("bundle"),
    output:
        RUN.marker("bundle"),
    log:
        RUN.log("bundle"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
        settings=RUN.settings("bundle"),
    shell:
        "{params.job:q} bundle 2> {log:q}"
