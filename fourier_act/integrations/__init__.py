"""Working with other libraries' models. Each part uses only those above it.

inspection/      finds a model's activations, what they compute and what they are for
methods/         how a patched method runs
saving/          transformers checkpoints and PEFT adapters with new activations
distributed.py   DDP, FSDP2 and tensor parallelism
patching/        `patch` and `unpatch`
"""
