"""What `tokenmill run` becomes: Snakemake, with tokenmill's logger among its plugins."""

import atexit
import gc
import runpy

# Snakemake's imports make many objects and no garbage, so looking for it is wasted.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

if __name__ == "__main__":
    from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

    from tokenmill.runner.snakemake import logger

    LoggerPluginRegistry().register_plugin("snakemake_logger_plugin_tokenmill", logger)
    runpy.run_module("snakemake", run_name="__main__", alter_sys=True)
