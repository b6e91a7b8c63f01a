"""`ttn train`: set a run up or resume it, and publish its MODEL."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.data.feature_cache import FeatureLoader
from ttn_fast.models.backbones import local_fingerprint
from ttn_fast.models.bundle import save_network
from ttn_fast.models.trained_on import save_trained_on
from ttn_fast.storage.output import Output, Plan, open_output
from ttn_fast.text.text_model import copy_text_model
from ttn_fast.train import resume, takeover
from ttn_fast.train.checkpoints import Checkpoints
from ttn_fast.train.distributed import joined
from ttn_fast.train.loop import Loop
from ttn_fast.train.metrics import Metrics
from ttn_fast.train.setup import Setup, Training
from ttn_fast.utils.devices import naming_what_to_lower, restoring_torch_settings
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger


@restoring_torch_settings()
@naming_what_to_lower("Lower train.batch_size, or set feed.loader=dali or train.cuda_graph=false")
def fit_model(training: Training, out: PathLike, overwrite: bool) -> dict[str, Any]:
    """The MODEL's summary, on every process."""
    with joined(training.device, training.train.patience) as team, ExitStack() as files:
        folder = _Folder(training, files)
        if finished := team.from_leader(lambda: folder.claim(out, overwrite)):
            return finished
        setup = Setup(training, team, Path(out))  # whatever may be refused is set up before anything is written
        team.from_leader(lambda: folder.begin(setup))
        setup.learner.follow_leader()
        done = int(setup.learner.network.step)
        logger.info(setup.describe(done))
        with closing(setup.learner) as learner:
            Loop(learner, setup.task, training.train, folder.checkpoints, folder.metrics, team).run(
                done, training.steps
            )
        return team.from_leader(lambda: folder.publish(setup))


class _Folder:
    """The MODEL's folder. Only the leader opens it."""

    output: Output
    checkpoints: Checkpoints | None = None
    metrics: Metrics | None = None

    def __init__(self, training: Training, files: ExitStack) -> None:
        self._training, self._files, source = training, files, training.targets.artefact
        settings = {name: value for name, value in training.settings().items() if name not in resume.FREE_TO_CHANGE}
        inputs = {"targets": source.fingerprint, "corpus": source.inputs["corpus"]["fingerprint"]}
        self._plan = resume.RunPlan(settings, inputs | local_fingerprint(training.model), {"targets": source.path})

    def claim(self, out: PathLike, overwrite: bool) -> dict[str, Any] | None:
        """Lock it. If it holds this run, finished, that run's summary."""
        targets = self._training.targets
        reads = [targets.artefact.path, targets.corpus.artefact.path]
        self.output = output = self._files.enter_context(open_output(out, "model", overwrite, reads))
        takeover.settle(output.path)
        self._files.callback(takeover.settle, output.path)
        self._plan = plan = replace(self._plan, earlier_corpus=resume.corpus_of(output.previous))
        if output.previous and not plan.differences(Plan.of(output.previous)):
            if damage := output.previous.damage("whole"):
                logger.warning(f"{damage}, so the model is made again, from its checkpoint if it has one.")
            elif finished := output.up_to_date(plan):
                return finished.summary
        self.checkpoints = self._files.enter_context(Checkpoints(output.path, output.staging))
        self._continues = resume.continues(output, plan, bool(self.checkpoints))
        return None

    def begin(self, setup: Setup) -> None:
        assert self.checkpoints is not None
        folder = model = self.output.path
        if not self._continues and (self.checkpoints or self.output.previous):
            folder = takeover.begin_aside(model)
            self.checkpoints.put_first_in(folder, then=partial(takeover.take_over, model))
        elif saved := self.checkpoints.newest():
            setup.learner.restore(saved)
        resume.record(folder, self._plan, self._training.recipe)
        self.metrics = self._files.enter_context(Metrics(folder, int(setup.learner.network.step)))

    def publish(self, setup: Setup) -> dict[str, Any]:
        assert self.checkpoints is not None and self.metrics is not None
        staging = self.output.staging
        save_network(setup.learner.network, setup.learner.weights(), staging)
        copy_text_model(self._training.targets.artefact, staging)
        save_trained_on(self._training.targets.corpus, self._training.images[0], staging)
        summary = {"steps": self._training.steps, **self.metrics.summary(), **setup.summary()}
        finished = self.output.publish(self._plan, summary)
        self.checkpoints.keep_newest(1)  # from which `train.steps` can be raised
        if isinstance(setup.task.loader, FeatureLoader):
            setup.task.loader.remove_others()
        return finished.summary
