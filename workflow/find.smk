# `tokenmill find --profile`: a job for each batch of shards. It is no part of the main workflow.

from tokenmill.runner.snakemake.private import Workflow

# Snakemake's own SLURM executors drop variables that some sites need, such as SLURM_CONF.
Workflow(workflow).extend_executor()


rule all:
    input:
        expand(
            "{folder}/{batch}.found.json",
            folder=config["folder"],
            batch=config["batches"],
        ),


rule search_shards:
    output:
        config["folder"] + "/{batch}.found.json",
    threads: config["threads"]
    resources:
        mem_mb=4000,
        runtime=180,
    params:
        python=config["python"],
        folder=config["folder"],
    shell:
        "{params.python:q} -P -m tokenmill.find.search {params.folder:q} {wildcards.batch:q}"
