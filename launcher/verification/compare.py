"""Hold what the ranks recorded against the one process."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from launcher.cluster import run_ranks
from launcher.config import Config
from launcher.errors import Problem, RequestError
from launcher.training.callback import Metrics
from launcher.training.preflight import preflight
from launcher.verification.culprit import first_departure
from launcher.verification.recording import Tamper, first_step, moved_buffers, read_pieces, record
from launcher.verification.reference import Reference
from launcher.verification.trial import Trial, plan_trial

TOLERANCE = 1e-4
# A gradient that is zero in exact arithmetic, such as a key bias's, is rounding noise on both sides.
_SMALLEST_SHARE = 1e-3
# For the loss and the gradient norm of a step in 16 bits, against fp32.
_HALF_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Finding:
    """The relative error of one `kind` of value: of a parameter, or of a metric."""

    step: int
    kind: str
    name: str
    error: float
    tolerance: float = TOLERANCE


@dataclass
class Verdict:
    trial: Trial
    findings: list[Finding] = field(default_factory=list)
    departure: tuple[str, str] | None = None
    """On failure: the module in which the layout first goes wrong, and how."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.error > finding.tolerance]

    @property
    def ok(self) -> bool:
        return not self.failures

    def worst_parameters(self) -> list[Finding]:
        """Each parameter's largest error, worst first."""
        ranked = sorted((f for f in self.findings if f.kind != "metric"), key=lambda finding: finding.error)
        return sorted({finding.name: finding for finding in ranked}.values(), key=lambda finding: -finding.error)


def verify(config: Config, steps: int = 3, most_ranks: int = 16, tamper: Tamper | None = None) -> Verdict:
    """Run the layout and one process side by side. `tamper` changes each rank's trainer first, to plant a fault."""
    with tempfile.TemporaryDirectory(prefix="launch-verify-") as scratch:
        folder = Path(scratch)
        trial = plan_trial(config, steps, most_ranks, folder)
        plan = preflight(trial.config, trial.topology).plan
        arguments = (trial.config, plan, folder, tamper)
        ranks = run_ranks(record, *arguments, None, ranks=trial.topology.world, log_dir=folder)
        reference = Reference(trial)
        verdict = judge(trial, folder, reference, [metrics for metrics, _ in ranks])
        if not verdict.ok:
            step, seen, expected = verdict.failures[0].step, [], {}
            if step:
                ranks = run_ranks(record, *arguments, step, ranks=trial.topology.world, log_dir=folder)
                reference.adopt(_assemble(trial, folder, "weight", step - 1)[0])
                reference.adopt(_assemble(trial, folder, "buffer", step - 1)[0])
                seen, expected = [activations for _, activations in ranks], reference.activations(step)
            failed = [(finding.kind, finding.name) for finding in verdict.failures]
            verdict.departure = first_departure(trial.blueprint, seen, expected, failed, TOLERANCE)
        elif not any(metrics["grad_norm"] for metrics in ranks[0][0]):
            cause = f"the first samples have nothing to learn from in {trial.config.data.seq_len} tokens"
            raise RequestError(Problem("data.path", cause, "leave it out, to check the layout on random tokens"))
        elif trial.half_precision:
            _check_half_precision(verdict, trial.half_precision, ranks[0][0][0], folder)
        return verdict


def _check_half_precision(verdict: Verdict, precision: str, expected: Metrics, folder: Path) -> None:
    config = verdict.trial.config
    config = replace(config, train=replace(config.train, precision=precision))
    seen = run_ranks(
        first_step, config, verdict.trial.blueprint.plan, ranks=verdict.trial.topology.world, log_dir=folder
    )[0]
    for name in ("loss", "grad_norm"):
        error = _ratio(abs(seen[name] - expected[name]), abs(expected[name]))
        verdict.findings.append(Finding(1, "metric", f"{name} in {precision}", error, _HALF_TOLERANCE))
    if not verdict.ok:
        verdict.departure = ("train.precision", f"fp32 agrees, but the {verdict.failures[0].name} is more than 5% off")


def judge(trial: Trial, folder: Path, reference: Reference, metrics: list[list[Metrics]]) -> Verdict:
    """Compare what the ranks recorded in `folder`, and each rank's metrics, up to the first step that differs."""
    verdict = Verdict(trial)
    start, verdict.findings = _assemble(trial, folder, "weight", 0)
    verdict.findings += _errors(0, "initial value", start, reference.parameters)
    for step, seen in enumerate(zip(*metrics, strict=True), 1):
        if verdict.ok:
            verdict.findings += _check_step(verdict, folder, reference, step, list(seen))
    return verdict


def _check_step(verdict: Verdict, folder: Path, reference: Reference, step: int, seen: list[Metrics]) -> list[Finding]:
    trial = verdict.trial
    grads, findings = _assemble(trial, folder, "grad", step)
    metrics, expected = reference.gradients(step)
    errors = list(_errors(step, "gradient", grads, expected))
    for name, value in metrics.items():
        size = max(abs(value), abs(metrics["loss"])) if name in reference.differences else abs(value)
        error = max(_ratio(abs(rank[name] - value), size) for rank in seen)
        errors.append(Finding(step, "metric", name, error))
    biases, bias_findings = _assemble(trial, folder, "buffer", step)
    errors += _bias_errors(step, biases, reference)
    findings += bias_findings
    another_step_counts = step < trial.config.train.steps or any(one.kind == "gradient" for one in verdict.findings)
    if reference.routers.is_tied and another_step_counts and any(finding.error > TOLERANCE for finding in errors):
        trial.notes.append(f"step {step}'s gradients are not compared: a token lies on the border of two experts")
    else:
        findings += errors

    # Adam turns the rounding of a tiny gradient into a whole step, so both sides update from the layout's gradients.
    before = {name: parameter.detach().clone() for name, parameter in reference.parameters.items()}
    reference.update(step, grads, seen[0]["grad_norm"])
    weights, weight_findings = _assemble(trial, folder, "weight", step)
    for name, parameter in reference.parameters.items():
        rounding = 2 * torch.finfo(torch.float32).eps * parameter.detach().abs()
        excess = ((weights[name] - parameter.detach()).abs() - rounding).clamp(min=0)
        findings.append(Finding(step, "update", name, _ratio(_norm(excess), _norm(parameter - before[name]))))
    for name, buffer in reference.buffers_apart.items():
        findings.append(Finding(step, "state", name, _state_error(biases[name], buffer)))
    reference.adopt(weights | biases)
    return findings + weight_findings


def _state_error(actual: Tensor, expected: Tensor) -> float:
    """Whole numbers, such as ids, are equal or wrong."""
    if expected.is_floating_point():
        return _ratio(_norm(actual - expected), _norm(expected))
    return 0.0 if torch.equal(actual, expected) else math.inf


def _bias_errors(step: int, biases: dict[str, Tensor], reference: Reference) -> Iterator[Finding]:
    """How far the routers' biases are from where the one process moves them, as a share of that move."""
    before = {name: bias.clone() for name, bias in reference.routers.biases.items()}
    reference.routers.move_biases()
    for name, bias in reference.routers.biases.items():
        yield Finding(step, "balancing", name, _ratio(_norm(biases[name] - bias), _norm(bias - before[name])))


def _assemble(trial: Trial, folder: Path, slot: str, step: int) -> tuple[dict[str, Tensor], list[Finding]]:
    """Whole tensors from their owners, and how far the other copies are from those."""
    blueprint = trial.blueprint
    absent = blueprint.buffers | (blueprint.frozen if slot == "grad" else set())
    shapes = {name: shape for name, shape in blueprint.shapes.items() if name not in absent}
    if slot == "buffer":
        shapes = {name: blueprint.shapes[name] for name in moved_buffers(trial.config, blueprint)}
    tensors = {name: torch.zeros(shape) for name, shape in shapes.items()}
    owners = {name: torch.zeros(shape, dtype=torch.uint8) for name, shape in shapes.items()}
    for name, box, owned, values in read_pieces(folder, slot, step):
        if owned:
            tensors[name] = tensors[name].to(values.dtype)  # A float cannot hold a 64-bit id.
            tensors[name][box.slices] = values
            owners[name][box.slices] += 1
    findings = [Finding(step, "ownership", name, math.inf) for name, count in owners.items() if (count != 1).any()]
    for name, box, owned, values in read_pieces(folder, slot, step):
        if not owned:
            original = tensors[name][box.slices]
            findings.append(Finding(step, f"replica's {slot}", name, _ratio(_norm(values - original), _norm(original))))
    return tensors, findings


def _errors(step: int, kind: str, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> Iterator[Finding]:
    norms = {name: _norm(tensor) for name, tensor in expected.items()}
    floor = _SMALLEST_SHARE * max(norms.values())
    for name, tensor in expected.items():
        yield Finding(step, kind, name, _ratio(_norm(actual[name] - tensor), max(norms[name], floor)))


def _norm(tensor: Tensor) -> float:
    return tensor.detach().double().norm().item()


def _ratio(difference: float, size: float) -> float:
    ratio = difference / size if size else math.inf if difference else 0.0
    return math.inf if math.isnan(ratio) else ratio
