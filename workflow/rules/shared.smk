# On a cluster, small steps of any kinds share a job, so that a run waits in the queue less often.
# Each keeps its own record and log. A rule whose threads or resources are set keeps its own jobs.


rule run_steps:
    input:
        RUN.inputs("run_steps/{number}"),
    output:
        RUN.marker("run_steps/{number}"),
    log:
        RUN.log("run_steps/{number}"),
    conda:
        ENVIRONMENT
    threads: RUN.threads
    resources:
        mem_mb=NEEDS.memory("run_steps/{number}"),
        runtime=NEEDS.time("run_steps/{number}"),
    params:
        job=RUN.job,
    shell:
        "{params.job:q} run_steps {wildcards.number:q} {threads} 2> {log:q}"
