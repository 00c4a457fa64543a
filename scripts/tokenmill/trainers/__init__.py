"""The trainers that tokenmill prepares data for. interface.py says what each one must provide."""

# For each `kind` in the config, the module under trainers/ that has its BACKEND.
BACKENDS = {
    "megatron-core": "megatron.backend",
    "megatron-core-bert": "megatron.backend",
    "megatron-core-t5": "megatron.backend",
    "megatron-deepspeed": "megatron.backend",
    "megatron-deepspeed-bert": "megatron.backend",
    "megatron-bert-2021": "megatron.backend",
    "megatron-bridge": "megatron.bridge",
    "cepe": "cepe.backend",
}
USUAL_KIND = "megatron-core"  # A bundle without a trainer gives data flags in this one's style.
