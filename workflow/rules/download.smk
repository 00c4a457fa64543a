# Remote files -> the download folder. Raw files are no rule's output, so runs can share them.


rule download_files:
    output:
        RUN.marker("download/{download}"),
    log:
        RUN.log("download/{download}"),
    localrule: RUN.config.download.run_on == "login"
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("download/{download}"),
        runtime=NEEDS.time("download/{download}"),
        downloads=1,
    params:
        job=RUN.job,
        echo=RUN.echo,
        settings=RUN.settings("download/{download}"),
    shell:
        "{params.job:q} download {wildcards.download:q} 2>&1 | tee {log:q} {params.echo}"


# Past `shards.max_jobs`, neighbours share a job. What is set for download_files holds here too.
rule download_shards:
    input:
        RUN.inputs("download_shards/{number}"),
    output:
        RUN.marker("download_shards/{number}"),
    log:
        RUN.log("download_shards/{number}"),
    localrule: RUN.config.download.run_on == "login"
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("download_shards/{number}"),
        runtime=NEEDS.time("download_shards/{number}"),
        downloads=1,
    params:
        job=RUN.job,
        echo=RUN.echo,
    shell:
        "{params.job:q} download_shards {wildcards.number:q} 2>&1 | tee {log:q} {params.echo}"
