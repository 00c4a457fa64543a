"""The names under which copies of the first release's common.smk import tokenmill.runner."""
