"""The trace of a model and the numeric probes, which end in a `ModelPlan`."""
