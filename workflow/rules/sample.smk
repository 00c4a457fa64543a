# Sidecars -> each document's fate -> Megatron prefixes -> other trainers' formats.


rule find_overlap:
    input:
        RUN.inputs("overlap/{batch}"),
    output:
        RUN.marker("overlap/{batch}"),
    log:
        RUN.log("overlap/{batch}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("overlap/{batch}"),
        runtime=NEEDS.time("overlap/{batch}"),
    params:
        job=RUN.job,
        settings=RUN.settings("overlap/{batch}"),
    shell:
        "{params.job:q} overlap {wildcards.batch:q} 2> {log:q}"


rule select_documents:
    input:
        RUN.inputs("select"),
    output:
        RUN.marker("select"),
    log:
        RUN.log("select"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("select"),
        runtime=NEEDS.time("select"),
    params:
        job=RUN.job,
        settings=RUN.settings("select"),
    shell:
        "{params.job:q} select 2> {log:q}"


rule export_part:
    input:
        RUN.inputs("export/{part}"),
    output:
        RUN.marker("export/{part}"),
    log:
        RUN.log("export/{part}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("export/{part}"),
        runtime=NEEDS.time("export/{part}"),
    params:
        job=RUN.job,
        settings=RUN.settings("export/{part}"),
    shell:
        "{params.job:q} export {wildcards.part:q} 2> {log:q}"


rule convert_part:
    input:
        RUN.inputs("convert_part/{part}"),
    output:
        RUN.marker("convert_part/{part}"),
    log:
        RUN.log("convert_part/{part}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("convert_part/{part}"),
        runtime=NEEDS.time("convert_part/{part}"),
    params:
        job=RUN.job,
        settings=RUN.settings("convert_part/{part}"),
    shell:
        "{params.job:q} convert_part {wildcards.part:q} 2> {log:q}"


rule convert_sample:
    input:
        RUN.inputs("convert/{format}"),
    output:
        RUN.marker("convert/{format}"),
    log:
        RUN.log("convert/{format}"),
    conda:
        ENVIRONMENT
    resources:
        mem_mb=NEEDS.memory("convert/{format}"),
        runtime=NEEDS.time("convert/{format}"),
    params:
        job=RUN.job,
        settings=RUN.settings("convert/{format}"),
    shell:
        "{params.job:q} convert {wildcards.format:q} 2> {log:q}"
