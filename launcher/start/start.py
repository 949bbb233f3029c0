"""The way of a request: find its site, learn what is left open, and check it once. Then `site.run(launch)`."""

from launcher.cluster.launch import Launch
from launcher.cluster.sites import find_site
from launcher.cluster.sites.base import Site
from launcher.config.changes import changed
from launcher.errors import RequestError
from launcher.start.auto import choose_layout
from launcher.start.checks import check
from launcher.start.request import Request


def prepare_launch(request: Request) -> tuple[Site, Launch]:
    """Raises a `RequestError` with all that is wrong. Nothing is written to the run folder yet."""
    site = find_site(request.asked, request.argv)
    return site, site.agree(lambda: check(settle(request, site), site), request.problems)


def settle(request: Request, site: Site) -> Request:
    """The request with the keys that the site dictates, and with the choice of `parallel=auto`."""
    request = request.learning(site.learn())
    config = request.config
    if not config.parallel.auto or request.problems:
        return request
    if ranks := site.started_ranks():
        config = changed(config, {"cluster.ranks_per_node": ranks})
    try:
        return request.learning(choose_layout(config, request.argv))
    except RequestError as error:
        return request.with_problems(*error.problems)
