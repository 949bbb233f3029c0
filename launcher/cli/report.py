"""`launch report`: a run or a sweep as one HTML page."""

import json
from argparse import ArgumentParser

from launcher.config.paths import local_path
from launcher.errors import Problem, RequestError
from launcher.reporting.runs import read_runs
from launcher.run.folder import write_whole


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch report",
        description="Draw a run or a sweep, also one that is still going, as one HTML page that needs no network.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=local_path, metavar="RUN_OR_SWEEP")
    parser.add_argument("-o", "--output", type=local_path, metavar="FILE", help="default: report.html in that folder")
    parser.add_argument("--json", action="store_true", help="print one JSON document, with the page's path")
    flags = parser.parse_args(argv)
    folder = flags.folder
    runs, is_sweep = read_runs(folder)
    output = (flags.output or folder / "report.html").absolute()
    if output.suffix.lower() not in (".html", ".htm"):
        raise RequestError(Problem("--output", f"{output} is not the name of a page", "end it with .html"))

    from launcher.reporting.page import render

    page = render(folder.resolve().name, runs, is_sweep)
    try:
        write_whole(output, page)
    except OSError as error:
        fix = "choose another place with --output FILE.html"
        raise RequestError(Problem(str(output), f"cannot be written: {error.strerror}", fix)) from None
    print(json.dumps({"path": str(output), "runs": len(runs)}) if flags.json else output)
    return 0
