"""`launch doctor`: check this machine's set-up."""

import json
from argparse import ArgumentParser
from dataclasses import asdict

from launcher.config import compose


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

    from launcher.planning.doctor import examine

    findings = list(examine(config))
    ok = all(finding.status != "error" for _, finding in findings)
    if flags.json:
        print(json.dumps({"ok": ok, "findings": [{"topic": topic, **asdict(finding)} for topic, finding in findings]}))
    else:
        for topic, finding in findings:
            print(
                f"{finding.status:<8} {topic:<14} {finding.text}" + f"\n{'':<24}fix: {finding.fix}" * bool(finding.fix)
            )
    return 0 if ok else 1
