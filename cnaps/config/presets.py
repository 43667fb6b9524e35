"""The published models' networks and recipes, with none of our additions."""

from typing import Any

_NETWORKS = {"set_encoder": "original", "generator": "original", "head": "linear-original", "taps": False}
NETWORKS: dict[str, dict[str, Any]] = {
    "cnaps": _NETWORKS,  # Requeima et al. 2019
    "cnaps-ar": _NETWORKS | {"adaptation": "film-ar"},
    "cnaps-tasknorm": _NETWORKS | {"norm": "task"},  # Bronskill et al. 2020
    "simple-cnaps": _NETWORKS | {"head": "mahalanobis"},  # Bateni et al. 2020
}
TASKS = {"max_way": 40, "max_support": 400, "valid_tasks": 1800}
"""The limits of Meta-Dataset's variable tasks, by the flags of `cnaps train`."""

_TASKS_A_STEP = 16


def networks(name: str) -> dict[str, Any]:
    """The arguments of `CNAPs`."""
    if name not in NETWORKS:
        raise ValueError(f"there is no preset {name!r}: choose from {', '.join(NETWORKS)}")
    return NETWORKS[name]


def recipe(name: str) -> dict[str, Any]:
    """The arguments of `Recipe`."""
    tasks, rate = (40_000, 1e-3) if networks(name).get("norm") == "task" else (110_000, 5e-4)
    return dict.fromkeys(("learning_rate", "gate_learning_rate", "scalar_learning_rate"), rate) | {
        "steps": tasks // _TASKS_A_STEP,
        "tasks_per_step": _TASKS_A_STEP,
        "validate_every": 10_000 // _TASKS_A_STEP,
        "schedule": "constant",
        "clip": 0.0,
        "loss": "sum",
        "penalty": 0.001,
        "resplits": 0,
        "new_domains": 0.0,
        "calibration": "none",
        "fallback": False,
    }
