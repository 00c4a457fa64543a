# `tokenmill find --profile`: a job for each batch of shards. It is no part of the main workflow.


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
    threads: 4
    resources:
        mem_mb=4000,
        runtime=180,
    params:
        python=config["python"],
        folder=config["folder"],
    shell:
        "{params.python:q} -P -m tokenmill.find.search {params.folder:q} {wildcards.batch:q}"
