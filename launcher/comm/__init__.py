"""Process groups, their NCCL options, and collectives with gradients."""
