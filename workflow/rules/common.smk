# RUN gives each rule its paths and inputs, NODES the nodes to publish to, and NEEDS its resources.

from tokenmill.runner.snakemake.needs import Needs
from tokenmill.runner.snakemake.publishing import Publishing
from tokenmill.runner.snakemake.run import Run

RUN = Run(workflow, config)
NODES = Publishing(RUN)
NEEDS = Needs(RUN, NODES)
ENVIRONMENT = "../../envs/tokenmill.yaml"


report: "../report/workflow.rst"


onstart:
    RUN.on_start()
    NODES.on_start()


onsuccess:
    RUN.on_success()


onerror:
    NODES.on_error()
    RUN.on_error()
