# The steps' records -> summary.json and report.html.


rule write_summary:
    input:
        RUN.inputs("summary/{target}"),
    output:
        RUN.marker("summary/{target}"),
    log:
        RUN.log("summary/{target}"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
        settings=RUN.settings("summary/{target}"),
    shell:
        "{params.job:q} summary {wildcards.target:q} 2> {log:q}"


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
