"""Optimizer state is named after its parameter, since positions change with the layout."""

PREFIX = "optimizer.state."
MASTER_SLOT = "master"


def state_name(parameter: str, slot: str) -> str:
    return f"{PREFIX}{parameter}.{slot}"


def is_state(name: str) -> bool:
    return name.startswith(PREFIX)


def owner_of(name: str) -> str:
    """The parameter that the state belongs to. A weight's name is returned as it is."""
    return name.removeprefix(PREFIX).rpartition(".")[0] if is_state(name) else name


def with_owner(name: str, parameter: str) -> str:
    """The name of the same slot of another parameter, or that parameter's own for a weight."""
    return state_name(parameter, name.rpartition(".")[2]) if is_state(name) else parameter
