# The steps' records -> summary.json and report.html.


rule write_summary:
    input:
        RUN.inputs("summary/{stage}"),
    output:
        RUN.marker("summary/{stage}"),
    log:
        RUN.log("summary/{stage}"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
        settings=RUN.settings("summary/{stage}"),
    shell:
        "{params.job:q} summary {wildcards.stage:q} 2> {log:q}"


rule write_report:
    input:
        RUN.inputs("report"),
    output:
        report(str(RUN.paths.report), caption="../report/data.rst", category="Data"),
    log:
        RUN.log("report"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
    shell:
        "{params.job:q} report 2> {log:q}"
