"""`ttn train`: set a run up or resume it, and publish its MODEL."""

import shutil

import torch

from ttn_fast.artefact import Artefact
from ttn_fast.devices import DTYPES, choose_precision, describe_device, naming_what_to_lower, tune_process
from ttn_fast.feed.loaders import choose_loader
from ttn_fast.feed.samples import SampleStream, split
from ttn_fast.feed.settings import FeedSettings
from ttn_fast.files import PathLike
from ttn_fast.kernels.tensors import describe_operators
from ttn_fast.model.bundle import WEIGHTS, save_tensors
from ttn_fast.model.settings import ModelSettings
from ttn_fast.model.start import new_network
from ttn_fast.output import Plan, open_output
from ttn_fast.progress import say
from ttn_fast.topics import text_model
from ttn_fast.topics.targets import Targets
from ttn_fast.train import resume
from ttn_fast.train.checkpoints import Checkpoints
from ttn_fast.train.learner import Learner
from ttn_fast.train.loop import Loop
from ttn_fast.train.metrics import Metrics
from ttn_fast.train.settings import TrainSettings

_ROWS_FOR_MEAN = 100_000


@naming_what_to_lower("Lower train.batch_size, or set feed.loader=dali or train.cuda_graph=false")
def fit_model(
    targets: Targets,
    out: PathLike,
    recipe: str,
    model: ModelSettings,
    feed: FeedSettings,
    train: TrainSettings,
    device: torch.device,
    seed: int,
    overwrite: bool,
) -> Artefact:
    images, held_out = split(targets, feed.held_out, seed)
    steps, source = train.total_steps(len(images)), targets.artefact
    settings = model.by_name() | feed.by_name() | train.by_name() | {"train.steps": steps, "seed": seed}
    plan = Plan(
        {name: settings[name] for name in settings if name not in resume.FREE_TO_CHANGE},
        {"targets": source.fingerprint},
        {"targets": source.path},
    )

    with open_output(out, "model", overwrite, reads=[source.path, targets.corpus.artefact.path]) as output:
        is_whole = output.previous and Plan.of(output.previous) == plan and not output.previous.damaged_file()
        if is_whole and (finished := output.up_to_date(plan)):
            return finished
        checkpoints = Checkpoints(output.path, output.staging)
        continues = resume.continues(output, plan, bool(checkpoints))

        # Whatever may be refused is set up before anything is written.
        tune_process(device)
        precision, why = choose_precision(train.precision, device)
        loader, loader_name = choose_loader(feed, targets.corpus, model, device, DTYPES[precision])
        mean_targets = targets.of_images(images[:: 1 + len(images) // _ROWS_FOR_MEAN]).mean(axis=0)
        learner = Learner(new_network(model, torch.from_numpy(mean_targets), seed), train, device, DTYPES[precision])
        if not continues:
            checkpoints.keep_newest(0)
        resume.record(output.path, plan, recipe)
        if saved := checkpoints.newest():
            learner.restore(saved)
            del saved
        done = int(learner.network.step)

        wordless = len(targets.corpus) - len(images) - len(held_out)
        say(f"Device: {device} ({describe_device(device)}). Precision: {precision} ({why}). Loader: {loader_name}.")
        if device.type == "cuda":
            graph = f"off ({learner.why_eager})" if learner.why_eager else "on"
            say(f"Operators: {describe_operators(device)}. CUDA graph: {graph}.")
        say(
            f"{f'Resuming at step {done:,} of' if done else 'Training for'} {steps:,} steps of {train.batch_size}, on "
            f"{len(images):,} images. Held out: {len(held_out):,}. "
            f"Left out, as their text has no known word: {wordless:,}."
        )
        loop = Loop(
            learner, loader, SampleStream(images, train.batch_size, model, seed), targets, held_out, train, seed
        )
        with Metrics(output.path, done) as metrics:
            loop.run(done, steps, checkpoints, metrics)

        save_tensors(learner.weights(), output.staging / WEIGHTS)
        for name in text_model.files(source.path):
            shutil.copyfile(source.path / name, output.staging / name)
        summary = {
            "steps": steps,
            **metrics.summary(),
            "recipe": recipe,
            "precision": precision,
            "device": describe_device(device),
        }
        summary |= {"images": len(images), "images_held_out": len(held_out), "images_without_known_words": wordless}
        finished = output.publish(plan, summary)
        checkpoints.keep_newest(1)  # from which `train.steps` can be raised
        return finished
