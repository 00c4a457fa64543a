# The rules that most runs do not use: a large run's passes, and those of a few settings.

from itertools import chain

from tokenmill.steps.optional import OPTIONAL
from tokenmill.steps.passes import PASSES

for kind in chain(*PASSES.values(), OPTIONAL.values()):

    rule:
        name:
            kind.rule
        input:
            RUN.inputs(kind.step("{part}")),
        output:
            RUN.marker(kind.step("{part}")),
        log:
            RUN.log(kind.step("{part}")),
        conda:
            ENVIRONMENT
        resources:
            mem_mb=NEEDS.memory(kind.step("{part}")),
            runtime=NEEDS.time(kind.step("{part}")),
        params:
            job=RUN.job,
            kind=kind.name,
            settings=RUN.settings(kind.step("{part}")),
        shell:
            "{params.job:q} {params.kind:q} {wildcards.part:q} 2> {log:q}"


# The next pass waits for this one job, and not each of its jobs for each of the last pass's.
rule await_pass:
    input:
        RUN.inputs("await/{kind}"),
    output:
        RUN.marker("await/{kind}"),
    log:
        RUN.log("await/{kind}"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=RUN.job,
        settings=RUN.settings("await/{kind}"),
    shell:
        "{params.job:q} await {wildcards.kind:q} 2> {log:q}"
