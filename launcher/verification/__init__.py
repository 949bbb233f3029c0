"""A layout against one process, parameter by parameter."""

from launcher.verification.compare import TOLERANCE, Verdict, verify

__all__ = ["TOLERANCE", "Verdict", "verify"]
