# Always loaded, on top of any --profile. Keep its keys out of other profiles: these win.
nolock: true # the head holds a lock of its own, which a killed head does not keep
rerun-incomplete: true # never wait for a SLURM job of a killed head
# An output that exists is whole, so the outputs of a killed head's jobs need not be made again.
ignore-incomplete: true
rerun-triggers: [mtime, params] # new code or a moved environment must re-tokenize nothing
keep-going: true # one bad file must not stop the other shards
show-failed-logs: true
scheduler: greedy # the ILP scheduler takes longer than the jobs when there are thousands
