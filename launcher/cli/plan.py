"""`launch plan`: memory, traffic and speed of a layout, with no ranks and no weights."""

import json
from argparse import ArgumentParser

from launcher.cluster.sites import as_started, find_site
from launcher.config import compose
from launcher.config.changes import changed
from launcher.run.console import log_to_console
from launcher.start.auto import choose_layout
from launcher.start.nodes import hardware_of


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch plan",
        usage="%(prog)s [--cuts] [--json] [OVERRIDES]",
        description="Estimate each rank's memory and traffic, and the step time. Exits 0 also if the run does not fit.",
        epilog="example: launch plan model=llama3_70b hardware=h100 cluster.nodes=64 parallel.mp=8 "
        "parallel.sharding=64 parallel.sharding_stage=3 parallel.sequence_parallel=true data.seq_len=8192 "
        "train.global_batch=512",
        allow_abbrev=False,
    )
    parser.add_argument("--cuts", action="store_true", help="show where the model can be cut, and why not elsewhere")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    flags, overrides = parser.parse_known_args(argv)
    config = compose(overrides)

    from launcher.models.analysis.text import describe_model_plan
    from launcher.planning.advice import remedies
    from launcher.planning.model import Model
    from launcher.planning.plan import find_nodes, make_plan
    from launcher.planning.text import describe_plan, notes
    from launcher.training.blueprints import blueprint_of

    if flags.cuts:
        cuts = blueprint_of(config).plan
        print(json.dumps(cuts.to_json()) if flags.json else describe_model_plan(cuts))
        return 0
    with log_to_console():
        site, config = find_site(config, overrides), as_started(config, overrides)
        if config.parallel.auto:
            config = changed(config, choose_layout(config, overrides, must_fit=False))
        plan = make_plan(config, find_nodes(config, hardware_of(site, config)), Model(config))
    advice = [] if plan.fits else remedies(plan)
    if flags.json:
        fixes = [{"overrides": fix.overrides, "peak_memory_bytes": fix.plan.peak_bytes} for fix in advice]
        print(json.dumps(plan.document() | {"remedies": fixes, "notes": notes(plan)}))
    else:
        print(describe_plan(plan, advice))
    return 0
