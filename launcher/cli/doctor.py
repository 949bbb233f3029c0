"""`launch doctor`: check this machine's set-up."""

import json
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import asdict

from launcher.cluster.sites import as_started
from launcher.config import Config, compose
from launcher.errors import RequestError


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch doctor",
        usage="%(prog)s [--json] [OVERRIDES]",
        description="Check this machine, for the run that the overrides describe. Exits 1 if something would stop it.",
        epilog="example: launch doctor cluster=slurm engine=deepspeed",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    flags, overrides = parser.parse_known_args(argv)
    config = compose(overrides)
    with suppress(RequestError):  # Slurm does not answer, which is among the findings.
        config = as_started(config, overrides)
    findings = _findings(config)
    ok = all(one["status"] != "error" for one in findings)
    if flags.json:
        print(json.dumps({"ok": ok, "findings": findings}))
    else:
        for one in findings:
            print(f"{one['status']:<8} {one['topic']:<14} {one['text']}")
            if one["fix"]:
                print(f"{'':<24}fix: {one['fix']}")
    return 0 if ok else 1


def _findings(config: Config) -> list[dict[str, str]]:
    try:
        from launcher.diagnostics.doctor import examine
    except (ImportError, OSError) as error:  # As when torch does not find its CUDA libraries.
        text = f"a package that every run needs does not load: {type(error).__name__}: {error}"
        fix = "install it again, in a build for this machine; `pip check` lists what is missing"
        return [{"topic": "versions", "status": "error", "text": text, "fix": fix}]
    return [{"topic": topic, **asdict(finding)} for topic, finding in examine(config)]
