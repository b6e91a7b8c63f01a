"""`ttn train`: from a run's settings to its trainer, and from that to a published MODEL."""

from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ttn_fast.config.settings import FeedSettings, ModelSettings, TrainSettings
from ttn_fast.data.feature_cache import FeatureLoader, choose_feature_loader
from ttn_fast.data.feature_file import FEATURES, remove_unused
from ttn_fast.data.loaders import Loader, choose_loader
from ttn_fast.data.passages import Passages
from ttn_fast.data.sampler import Sampler, split
from ttn_fast.errors import InputError
from ttn_fast.kernels.tensors import describe_operators
from ttn_fast.models.card import model_output
from ttn_fast.models.factory import add_joint_head, new_network, save_network, save_trained_on
from ttn_fast.models.hub import local_fingerprint
from ttn_fast.models.losses import choose_loss
from ttn_fast.models.network import Network
from ttn_fast.models.pretrained import PretrainedNet
from ttn_fast.models.published import warn_if_unsure
from ttn_fast.models.text_tower import choose_text_tower
from ttn_fast.storage.output import Output, Plan
from ttn_fast.text.targets import Targets
from ttn_fast.text.text_model import copy_text_model, is_given
from ttn_fast.train import resume
from ttn_fast.train.checkpoints import Checkpoints, checkpoint_files
from ttn_fast.train.distributed import SINGLE_PROCESS, DistributedContext, distributed_context
from ttn_fast.train.held_out import BestWeights
from ttn_fast.train.metrics import Metrics
from ttn_fast.train.task import Task, TopicTask
from ttn_fast.train.trainer import Trainer
from ttn_fast.utils.devices import (
    DTYPES,
    choose_precision,
    describe_device,
    naming_what_to_lower,
    restoring_torch_settings,
    tune_process,
)
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger

_ROWS_FOR_MEAN = 100_000


@dataclass(frozen=True)
class RunConfig:
    """All that decides a run."""

    targets: Targets
    recipe: str
    model: ModelSettings
    feed: FeedSettings
    train: TrainSettings
    device: torch.device
    seed: int

    @cached_property
    def images(self) -> tuple[np.ndarray, np.ndarray]:
        """Those to train on, and those held out."""
        return split(self.targets, self.feed.held_out_share(int(self.targets.has_words.sum())), self.seed)

    @cached_property
    def mean_targets(self) -> Tensor:
        """Of the pictures to train on."""
        return self._mean_of(self.images[0])

    @cached_property
    def guess(self) -> Tensor:
        """The baseline: the whole corpus's mean. The topics know the held-out articles, so it must too, or it would
        lose on a topic of theirs that no other article has."""
        return self._mean_of(np.concatenate(self.images))

    def _mean_of(self, images: np.ndarray) -> Tensor:
        return torch.from_numpy(self.targets.of_images(images[:: 1 + len(images) // _ROWS_FOR_MEAN]).mean(axis=0))

    @property
    def steps(self) -> int:
        return self.train.total_steps(len(self.images[0]))

    def settings(self) -> dict[str, Any]:
        by_name = self.model.by_name() | self.feed.by_name() | self.train.by_name()
        return by_name | {"train.steps": self.steps, "seed": self.seed}

    def origin(self) -> dict[str, Any]:
        """As plain data, which a batch can carry."""
        source = self.targets.artefact
        about = {"targets": str(source.path.resolve()), "fingerprint": source.fingerprint, "recipe": self.recipe}
        return self.settings() | about

    @classmethod
    def from_origin(cls, origin: dict[str, Any], device: torch.device) -> Self:
        if (targets := Targets(origin["targets"])).artefact.fingerprint != origin["fingerprint"]:
            raise InputError(f"{origin['targets']} has changed since this batch was drawn. Make it again as it was.")
        sections = ModelSettings.stored(origin), FeedSettings.stored(origin), TrainSettings.stored(origin)
        return cls(targets, origin["recipe"], *sections, device, origin["seed"])

    def changed(self, values: dict[str, Any]) -> Self:
        return replace(self, feed=self.feed.changed(values), train=self.train.changed(values))

    def sampler(self) -> Sampler:
        return Sampler(self.images[0], self.train.batch_size, self.model, self.seed, self.train.crop_scale)

    def loader(self, world_size: int = 1) -> tuple[Loader, str]:
        dtype = DTYPES[choose_precision(self.train.precision, self.device)[0]]
        batch_size = -(-self.train.batch_size // world_size)
        return choose_loader(self.feed, self.targets.corpus, self.model, batch_size, self.device, dtype)


@restoring_torch_settings()
@naming_what_to_lower("Lower train.batch_size, or set feed.loader=dali or train.cuda_graph=false")
def train(config: RunConfig, out: PathLike, overwrite: bool) -> dict[str, Any]:
    """The MODEL's summary, on every rank."""
    with distributed_context(config.device, config.train.patience) as context, ExitStack() as files:
        folder = _ModelFolder(config, files)
        if finished := context.on_primary(lambda: folder.claim(out, overwrite)):
            return finished
        with closing(TopicTrainer(config, context, Path(out))) as trainer:  # it may refuse, so nothing is written yet
            context.on_primary(lambda: folder.begin(trainer))
            trainer.broadcast_state()
            logger.info(trainer.describe())
            trainer.train(trainer.task, config.steps, folder.checkpoints, folder.metrics)
        return context.on_primary(lambda: folder.publish(trainer))


class TopicTrainer(Trainer):
    """A new network, with the loader and the `task` that teach it the targets."""

    def __init__(
        self, config: RunConfig, context: DistributedContext = SINGLE_PROCESS, folder: Path | None = None
    ) -> None:
        """A frozen backbone's features are kept in `folder`, the MODEL's."""
        self.config, held_out = config, config.images[1]
        targets, model, settings, device = config.targets, config.model, config.train, config.device
        if settings.batch_size < context.world_size:
            raise InputError(
                f"train.batch_size is {settings.batch_size}, which leaves some of the {context.world_size} processes "
                "without an image. Raise it, or start fewer."
            )
        if model.is_frozen and context.world_size > 1:
            raise InputError(
                "A frozen backbone's head trains in one process. Drop torchrun, or set model.finetune=true."
            )
        tune_process(device)
        self._precision, self._why_precision = choose_precision(settings.precision, device)
        dtype, loss = DTYPES[self._precision], choose_loss(model, targets.artefact, settings.loss)
        network = new_network(model, config.mean_targets, config.seed, loss)
        if folder and isinstance(network, PretrainedNet) and model.is_frozen:
            loader, self._loader = choose_feature_loader(config.feed, targets.corpus, network, device, dtype, folder)
        else:
            loader, self._loader = config.loader(context.world_size)
        passages = self._passages(network, dtype, folder if context.is_primary else None) if model.joint else None
        guess, keeps_best = loss.best_logits(config.guess), settings.keep == "best" and len(held_out) > 0
        self.task = TopicTask(
            targets, loader, config.sampler(), held_out, settings.mixup, context, device, passages, guess, keeps_best
        )
        super().__init__(network, settings, device, dtype, context)
        learned = {name: weight for name, weight in self.weights().items() if name not in self.optimiser.frozen}
        self.best = BestWeights(learned, guess) if keeps_best else None

    def evaluate(self, task: Task) -> dict[str, float]:
        figures = super().evaluate(task)
        if self.best and figures:
            self.best.offer(int(self.network.step), self.weights(), figures)
        return figures

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | (self.best.state if self.best else {})

    def kept(self) -> tuple[int, dict[str, Tensor]]:
        """The weights that the MODEL gets, and their step."""
        if self.best and self.best.step:
            return int(self.best.step), self.weights() | self.best.weights
        return self.config.steps, self.weights()

    def _passages(self, network: Network, dtype: torch.dtype, folder: Path | None) -> Passages:
        """The joint head's texts. They decide its size, so this also gives the network that head."""
        targets, language = self.config.targets, self.config.targets.artefact.settings["topics.language"]
        passages = Passages(targets.corpus, language, tower := choose_text_tower(network, language))
        if tower:
            tower.to(self.config.device)
            with nullcontext(folder) if folder else TemporaryDirectory() as kept:
                passages.embed(Path(kept, FEATURES), dtype)
            tower.to("cpu")
        add_joint_head(network, len(passages.tf_idf.idf), tower.width if tower else 0)
        return passages

    def summary(self) -> dict[str, Any]:
        (images, held_out), targets = map(len, self.config.images), self.config.targets
        model, tower = self.config.model, self.task.passages and self.task.passages.tower
        published = {
            "pretrained": model.is_pretrained and model.backbone,
            "text_encoder": tower and tower.description["name"],
        }
        return {
            "recipe": self.config.recipe,
            "precision": self._precision,
            "device": describe_device(self.config.device),
            "processes": self.context.world_size,
            "images": images,
            "images_held_out": held_out,
            "articles_held_out": len(np.unique(targets.corpus.article_of_image[self.config.images[1]])),
            "images_without_known_words": int((~targets.has_words)[targets.corpus.article_of_image].sum()),
        } | {key: name for key, name in published.items() if name}

    def describe(self) -> str:
        config, facts, device, done = self.config, self.summary(), self.device, int(self.network.step)
        lines = [
            f"Device: {device} ({facts['device']}). Precision: {self._precision} ({self._why_precision}). "
            f"Loader: {self._loader}."
        ]
        if config.model.is_pretrained:
            how = "fine-tuned" if config.model.finetune else "frozen"
            lines.append(f"Backbone: {config.model.backbone}, pretrained and {how}.")
        if passages := self.task.passages:
            tower = f", and the frozen text encoder of {facts['text_encoder']}" if passages.tower else ""
            lines.append(f"Joint head: {len(passages.tf_idf.idf):,} words{tower}.")
        if device.type == "cuda":
            graph = f"off ({self.why_eager})" if self.why_eager else "on"
            lines.append(f"Operators: {describe_operators(device)}. CUDA graph: {graph}.")
        if self.context.world_size > 1:
            lines.append(
                f"{self.context.world_size} processes share each batch, through {torch.distributed.get_backend()}."
            )
        lines.append(
            f"{f'Resuming at step {done:,} of' if done else 'Training for'} {config.steps:,} steps of "
            f"{config.train.batch_size}, on {facts['images']:,} images. Held out: {facts['images_held_out']:,}."
        )
        if wordless := facts["images_without_known_words"]:
            lack = "article has no vector" if is_given(config.targets.artefact) else "text has no known word"
            lines.append(f"Left out, as their {lack}: {wordless:,}.")
        return "\n".join(lines)


class _ModelFolder:
    """The MODEL's folder. Only the primary rank opens it."""

    output: Output
    checkpoints: Checkpoints | None = None
    metrics: Metrics | None = None

    def __init__(self, config: RunConfig, files: ExitStack) -> None:
        self._config, self._files, source = config, files, config.targets.artefact
        settings = {name: value for name, value in config.settings().items() if name not in resume.FREE_TO_CHANGE}
        inputs = {"targets": source.fingerprint, "corpus": source.inputs["corpus"]["fingerprint"]}
        self._plan = resume.RunPlan(settings, inputs | local_fingerprint(config.model), {"targets": source.path})

    def claim(self, out: PathLike, overwrite: bool) -> dict[str, Any] | None:
        """Lock the folder. If this run is already finished there, return its summary."""
        targets = self._config.targets
        reads = [targets.artefact.path, targets.corpus.artefact.path]
        self.output = output = self._files.enter_context(model_output(out, overwrite, reads))
        resume.finish_replacement(output.path)
        self._files.callback(resume.finish_replacement, output.path)
        self._plan = plan = replace(self._plan, earlier_corpus=resume.corpus_of(output.previous))
        if output.previous and not plan.differences(Plan.of(output.previous)):
            if damage := output.previous.damage("whole"):
                logger.warning(f"{damage}, so the model is made again, from its checkpoint if it has one.")
            elif finished := output.up_to_date(plan):
                return finished.summary
        self.checkpoints = self._files.enter_context(Checkpoints(output.path, output.staging))
        self._continues = resume.continues(output, plan, bool(checkpoint_files(output.path)))
        return None

    def begin(self, trainer: TopicTrainer) -> None:
        assert self.checkpoints is not None
        folder = model = self.output.path
        if not self._continues and (checkpoint_files(model) or self.output.previous):
            folder = resume.stage_replacement(model)
            self.checkpoints.put_first_in(folder, then=partial(resume.commit_replacement, model))
        elif saved := self.checkpoints.newest():
            trainer.load_state_dict(saved)
        resume.record(folder, self._plan, self._config.recipe)
        if trainer.network.joint and trainer.network.is_clip_like and not trainer.network.step:
            trainer.task.calibrate(trainer.network)
        self.metrics = self._files.enter_context(Metrics(folder, int(trainer.network.step)))

    def publish(self, trainer: TopicTrainer) -> dict[str, Any]:
        assert self.checkpoints is not None and self.metrics is not None
        staging, (kept_step, weights) = self.output.staging, trainer.kept()
        save_network(trainer.network, weights, staging)
        copy_text_model(self._config.targets.artefact, staging)
        if passages := trainer.task.passages:
            passages.save(staging)
        save_trained_on(self._config.targets.corpus, self._config.images[0], staging)
        summary = {"steps": self._config.steps, **self.metrics.summary(kept_step), **trainer.summary()}
        finished = self.output.publish(self._plan, summary)
        warn_if_unsure(summary)
        self.checkpoints.keep_newest(1)  # from which `train.steps` can be raised
        pictures = loader.features if isinstance(loader := trainer.task.loader, FeatureLoader) else None
        remove_unused(self.output.path, list(filter(None, [pictures, passages.tower_vectors if passages else None])))
        return finished.summary
