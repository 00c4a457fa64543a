# From the frozen plan, RUN gives paths and inputs, NODES where to publish, and NEEDS resources.

from tokenmill.runner.needs import Needs
from tokenmill.runner.publishing import Publishing
from tokenmill.runner.run import Run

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
