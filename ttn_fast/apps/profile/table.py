"""A profile in words."""

from collections.abc import Iterator
from typing import Any

from ttn_fast.utils.log import duration

_GAIN_WORTH_A_MENTION = 1.1


def lines(profile: dict[str, Any]) -> Iterator[str]:
    yield f"Recipe {profile['recipe']}, batch {profile['batch_size']}, on {profile['device']}."
    yield f"\n{'loader alone':<24}{'images/s':>10}"
    yield from (f"{name:<24}{speed:>10,.0f}" for name, speed in profile["loaders"].items())
    yield from (f"{name:<24}{'-':>10}  {why}" for name, why in profile["unavailable"].items())

    yield f"\n{'step alone':<24}{'images/s':>10}{'memory, GB':>12}"
    for trial in profile["step_trials"]:
        fits = "images_per_second" in trial
        figures = "{images_per_second:>10,.0f}{memory_gb:>12.2f}".format(**trial) if fits else "  does not fit"
        yield f"{step_name(trial):<24}{figures}"

    yield f"\n{'together':<24}{'images/s':>10}{'data wait':>12}"
    for run in runs(profile):
        yield f"{run_name(run):<24}{run['images_per_second']:>10,.0f}{run['data_wait']:>12.0%}"

    yield f"\n{'layer':<12}{'forward ms':>12}{'backward ms':>13}{'share':>8}{'GFLOP/s':>10}"
    total = sum(map(_milliseconds, profile["layers"]))
    for row in profile["layers"]:
        flops = f"{row['flop'] / _milliseconds(row) / 1e6:>10,.0f}" if row["flop"] else ""
        times = f"{row['forward_ms']:>12.2f}{row['backward_ms']:>13.2f}"
        yield f"{row['name']:<12}{times}{_milliseconds(row) / total:>8.0%}{flops}"
    flops, peak = profile["flops"], profile["matrix_product_flops"]
    yield f"The step reaches {flops / 1e9:,.0f} GFLOP/s: {flops / peak:.0%} of a matrix product's {peak / 1e9:,.0f}.\n"
    yield from verdict(profile)


def verdict(profile: dict[str, Any]) -> Iterator[str]:
    as_set, advised = profile["as_set"], profile["advised"]
    yield f"Limit: the {as_set['limit']}. {_cause(profile, as_set)}"
    if advised == as_set:
        yield f"Flags: {' '.join(profile['flags'])}, as now."
    else:
        gain = advised["images_per_second"] / as_set["images_per_second"]
        yield f"Flags: {' '.join(profile['flags'])}, for {gain:.2f}× the speed. The {advised['limit']} then limits it."
    fastest = max(profile["step_trials"], key=lambda trial: trial.get("images_per_second", 0))
    gain = fastest["images_per_second"] / advised["alone"]["step"]
    if advised["limit"] == "step" and fastest["batch_size"] != profile["batch_size"] and gain > _GAIN_WORTH_A_MENTION:
        yield f"train.batch_size={fastest['batch_size']} is {gain:.2f}× as fast, but changes what is learned."
    speed = f"{profile['images_per_second']:,.0f} images/s"
    yield f"Time: {duration(profile['seconds'])} for {profile['steps']:,} steps, at {speed}."


def runs(profile: dict[str, Any]) -> list[dict[str, Any]]:
    return [profile["as_set"], *([profile["advised"]] if profile["advised"] != profile["as_set"] else [])]


def step_name(trial: dict[str, Any]) -> str:
    return f"{trial['precision']}, batch {trial['batch_size']}"


def run_name(run: dict[str, Any]) -> str:
    return f"{run['loader']} with {run['precision']}"


def _cause(profile: dict[str, Any], run: dict[str, Any]) -> str:
    if run["limit"] == "loader":
        return (
            f"{run['loader']} gives {run['alone']['loader']:,.0f} images/s, and the step waits {run['data_wait']:.0%} "
            "of the time. Another loader, more cores or a faster disk would help."
        )
    slowest = max(profile["layers"], key=_milliseconds)
    return f"Its largest part is {slowest['name']}. A faster device, more processes or a smaller network would help."


def _milliseconds(row: dict[str, Any]) -> float:
    return row["forward_ms"] + row["backward_ms"]
