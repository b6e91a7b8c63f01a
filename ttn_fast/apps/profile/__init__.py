"""`ttn profile`. Its folder gets a table, the JSON, a plot and a trace."""

from collections.abc import Mapping
from typing import Any

from ttn_fast.api import choose_run
from ttn_fast.apps.profile import plot, table
from ttn_fast.apps.profile.sweep import run_sweep
from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import FORMAT_1
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.utils.devices import naming_what_to_lower, restoring_torch_settings
from ttn_fast.utils.files import PathLike, write_json
from ttn_fast.utils.parallel import process_count

_MOST_SECONDS = 3600


@restoring_torch_settings()
@naming_what_to_lower("Lower train.batch_size")
def profile_training(
    targets: PathLike,
    out: PathLike = "ttn-profile",
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    seconds: float = 60,
    device: str = "auto",
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Measure what limits training on this machine.

    Args:
        seconds: About how long to measure for. The other arguments are `train_model`'s.

    Returns:
        The speeds, with the `limit`, the `flags` to train with, and the `seconds` that the recipe will take.

    Example:
        >>> ttn_fast.profile_training("out/targets", recipe="paper")["flags"]
    """
    config, _ = choose_run(targets, recipe, settings, device, seed, None)
    if not 0 < seconds <= _MOST_SECONDS:
        raise InputError(f"--seconds must be above 0 and at most {_MOST_SECONDS}, not {seconds}.")
    if process_count() > 1:
        raise InputError("`ttn profile` measures one process. Run it without torchrun, at one process's batch size.")
    if config.model.is_frozen:
        raise InputError("A frozen backbone runs once, before the steps that this times. Set model.finetune=true.")
    source = config.targets.artefact
    plan = Plan(config.settings() | {"device": str(config.device)}, {"targets": source.fingerprint})
    with open_output(out, "profile", overwrite, reads=[source.path, config.targets.corpus.artefact.path]) as output:
        if output.previous and (problems := plan.differences(Plan.of(output.previous))):
            output.refuse_unless_overwriting(problems[:3])
        profile = run_sweep(config, seconds, output.staging)
        write_json(output.staging / "profile.json", {"format": FORMAT_1, **profile})
        (output.staging / "profile.txt").write_text("\n".join(table.lines(profile)) + "\n", encoding="utf-8")
        plot.draw(profile, output.staging / "profile.png")
        output.publish(plan, {})
    return profile
