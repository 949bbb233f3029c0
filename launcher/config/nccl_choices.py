"""NCCL's `NCCL_ALGO` and `NCCL_PROTO` lists, and which choice can run which collective (as of NCCL 2.29)."""

from collections.abc import Iterator

from launcher.config.keys import choose_from
from launcher.errors import Problem, RequestError, collect

PROTOCOLS = ("LL", "LL128", "Simple")
ALGORITHMS = ("Ring", "Tree", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT")
_WITH_EVERY_PROTOCOL = {"Ring", "Tree"}  # The others have only Simple.
_CAN_RUN = {
    "allreduce": set(ALGORITHMS) - {"PAT"},
    "allgather": {"Ring", "PAT", "NVLS", "CollNetDirect"},
    "reducescatter": {"Ring", "PAT", "NVLS", "CollNetDirect"},
    "broadcast": {"Ring"},
    "reduce": {"Ring"},
}


def algorithms_by_collective(text: str, key: str = "algo") -> dict[str, list[str]]:
    """The algorithms that `text` leaves to each collective that it restricts.

    NCCL applies a bare `Tree` to every collective, and then fails in those that have no tree. Here it
    applies to those that have one.
    """
    chosen = {}
    for collective, names in _entries(text, ALGORITHMS, key):
        targets = [collective] if collective else list(_CAN_RUN)
        for target in targets:
            if usable := [name for name in names if name in _CAN_RUN[target]]:
                chosen[target] = usable
            elif collective:
                fix = f"for {target} choose from {', '.join(sorted(_CAN_RUN[target]))}"
                raise RequestError(Problem(key, f"{','.join(names)} cannot run {target}", fix))
    return chosen


def algo_variable(text: str) -> str:
    """The value of `NCCL_ALGO` for `text`."""
    return ";".join(f"{target}:{','.join(names)}" for target, names in algorithms_by_collective(text).items())


def choice_problems(algo: str | None, algo_key: str, proto: str | None, proto_key: str) -> list[Problem]:
    """What NCCL would reject in the two lists, or fail on in the middle of a run."""
    problems: list[Problem] = []
    algorithms: dict[str, list[str]] = {}
    protocols: dict[str, list[str]] = {}
    if algo:
        with collect(problems):
            algorithms = algorithms_by_collective(algo, algo_key)
    if proto:
        with collect(problems):
            for collective, names in _entries(proto, PROTOCOLS, proto_key):
                protocols |= dict.fromkeys([collective] if collective else _CAN_RUN, names)
    for target, names in algorithms.items():
        if "Simple" not in protocols.get(target, PROTOCOLS) and not _WITH_EVERY_PROTOCOL.intersection(names):
            cause = f"{','.join(names)} has only the Simple protocol, which {proto_key}={proto} rules out"
            problems.append(Problem(algo_key, cause, "allow Simple, or add Ring to the algorithms"))
    return problems


def _entries(text: str, known: tuple[str, ...], key: str) -> Iterator[tuple[str, list[str]]]:
    """Each `[collective:][^]name,name` between semicolons, as the collective or "" and the names it allows."""
    spelt = {name.lower(): name for name in known}
    for index, entry in enumerate(text.replace(" ", "").rstrip(";").split(";")):
        prefix, _, listed = entry.rpartition(":")
        collective = prefix.lower()
        if collective and collective not in _CAN_RUN:
            raise RequestError(Problem(key, f"{prefix!r} is not a collective", choose_from(prefix, list(_CAN_RUN))))
        if index and not collective:
            fix = "put the list for all collectives first, and write the others as `allreduce:...`"
            raise RequestError(Problem(key, f"{entry!r} names no collective", fix))
        words = listed.removeprefix("^").split(",")
        for word in words:
            if word.lower() not in spelt:
                raise RequestError(Problem(key, f"NCCL has no {word!r}", choose_from(word, known)))
        named = {spelt[word.lower()] for word in words}
        names = [name for name in known if (name in named) != listed.startswith("^")]
        if not names:
            raise RequestError(Problem(key, f"{entry!r} rules out every choice", "leave at least one"))
        yield collective, names
