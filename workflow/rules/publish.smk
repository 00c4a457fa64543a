# The bundle -> a verified copy on each node. Every run looks again and copies what is missing.


wildcard_constraints:
    token="[0-9a-f]{8}",
    node="[A-Za-z0-9][A-Za-z0-9._-]*",


rule stage_here:
    input:
        rules.link_bundle.output,
    output:
        RUN.marker("publish/{token}/here"),
    log:
        RUN.log("publish/{token}/here"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
    shell:
        "{params.job:q} stage {output:q} 2> {log:q}"


rule stage_on_node:
    input:
        rules.link_bundle.output,
    output:
        RUN.marker("publish/{token}/nodes/{node}"),
    log:
        RUN.log("publish/{token}/nodes/{node}"),
    conda:
        ENVIRONMENT
    resources:
        **NODES.site_resources,
        mem_mb=NEEDS.memory("stage"),
        runtime=NEEDS.time("stage"),
        copies=1,
        slurm_partition=NODES.partition,
        slurm_extra=NODES.pin,
    params:
        job=RUN.job,
    shell:
        "{params.job:q} stage {output:q} {wildcards.node:q} 2> {log:q}"


rule confirm_nodes:
    input:
        NODES.markers,
        rules.write_report.output,
    output:
        RUN.marker("publish/{token}/all"),
    log:
        RUN.log("publish/{token}/all"),
    retries: 0
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
        nodes=NODES.names,
    shell:
        "{params.job:q} confirm {output:q} {params.nodes:q} 2> {log:q}"
