import itertools
import math
import shutil
from functools import partial

import pytest
import torch
from killing import is_killed
from runs import assert_same_run
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import TINY, TINY_FLAGS, contents, lay_out, read_jsonl

import ttn_fast
from ttn_fast.config import recipes
from ttn_fast.train import resume

SPEED = "images_per_second", "data_wait", "seconds_left"
RECIPES = pytest.mark.parametrize("recipe", ["paper", "small"])


def interrupt(_trainer):
    raise KeyboardInterrupt


def test_it_learns_and_logs(work):
    lines = read_jsonl(work / "model/metrics.jsonl")
    held_out = {"held_out_loss", "baseline_loss", "sure_gain", "confidence", "held_out_recall", "chance_recall"}
    held_out |= {"held_out_joint_loss", "images_held_out", "articles_held_out"}
    assert set(lines[-1]) == {"step", "loss", "learning_rate", *held_out, *SPEED}
    prior_loss = -6 * (math.log(1 / 6) / 6 + math.log(5 / 6) * 5 / 6)
    assert lines[-1]["held_out_loss"] < 0.6 * prior_loss
    events = EventAccumulator(str(work / "model/tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (line["step"], pytest.approx(line["loss"])) for line in lines
    ]


@RECIPES
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resuming_mid_epoch_after_a_drop_gives_the_same_bits(train, before_step, tmp_path, recipe, precision, capsys):
    train("whole", recipe, precision=precision)
    before_step(9, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train("broken", recipe, precision=precision)
    with pytest.raises(ttn_fast.InputError, match="unfinished"):
        ttn_fast.load(tmp_path / "broken")
    train("broken", recipe, precision=precision, checkpoint_every=100)
    assert "Resuming at step 6" in capsys.readouterr().err
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert all(
        t.dtype == torch.float32
        for t in load_file(tmp_path / "whole/model.safetensors").values()
        if t.is_floating_point()
    )


def test_steps_may_be_raised_where_the_schedule_allows(train, tmp_path, capsys):
    train("whole")
    train("raised", steps=5)
    train("raised")
    assert "Resuming at step 5" in capsys.readouterr().err
    assert_same_run(tmp_path / "whole", tmp_path / "raised")


@pytest.mark.parametrize(
    ("recipe", "change"), [("paper", {"learning_rate": 0.5}), ("paper", {"steps": 8}), ("small", {"steps": 10})]
)
def test_any_other_change_is_refused_by_name(train, tmp_path, recipe, change, capsys):
    train(recipe=recipe)
    before = contents(tmp_path)
    with pytest.raises(ttn_fast.InputError, match=f"train.{next(iter(change))} was .*--overwrite"):
        train(recipe=recipe, **change)
    assert contents(tmp_path) == before


def test_overwriting_starts_afresh(train, tmp_path):
    train("whole", steps=8)
    train("replaced", learning_rate=0.002)
    train("replaced", steps=8, overwrite=True)
    assert_same_run(tmp_path / "whole", tmp_path / "replaced")


def fail(_trainer):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("step", [1, 3])
def test_overwriting_keeps_the_old_run_until_the_new_has_a_checkpoint(train, before_step, tmp_path, capsys, step):
    train("whole")
    before_step(8, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train()
    before = contents(tmp_path / "model")
    before_step(step, fail)
    with pytest.raises(ttn_fast.InputError, match="out of memory"):
        train(overwrite=True, batch_size=32)
    assert contents(tmp_path / "model") == before
    train()
    assert "Resuming at step 6" in capsys.readouterr().err
    assert_same_run(tmp_path / "whole", tmp_path / "model")


def test_from_its_first_checkpoint_the_new_run_is_the_folders(train, before_step, tmp_path):
    train("whole", batch_size=8)
    train()
    before_step(5, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(overwrite=True, batch_size=8)
    assert [file.name for file in (tmp_path / "model/checkpoints").iterdir()] == ["step-000000003.safetensors"]
    assert len(list((tmp_path / "model/tensorboard").iterdir())) == 1
    train(batch_size=8)
    assert_same_run(tmp_path / "whole", tmp_path / "model")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_each_file_operation_of_a_takeover(tmp_path):
    def run(name, step):
        files = ["run.json", "metrics.jsonl", f"tensorboard/events.out.tfevents.{step}.ttn"]
        return dict.fromkeys(
            [*files, f"checkpoints/step-{step:09}.safetensors", "checkpoints/step-000000001.safetensors"], name
        )

    old, new, seen = run("old", 9), run("new", 3), []
    for nth in itertools.count():
        model = lay_out(tmp_path / str(nth), old | {"checkpoints/mine.safetensors": "mine"})
        lay_out(resume.stage_replacement(model), new)
        if not is_killed(partial(resume.commit_replacement, model), nth):
            break
        seen.append(resume.run_file(model).read_text())
        resume.finish_replacement(model)
        found = {str(name): content.decode() for name, content in contents(model).items()}
        assert found == {"old": old, "new": new}[seen[-1]] | {"checkpoints/mine.safetensors": "mine"}
    assert seen[0] == "old" and seen[1:] == ["new"] * (len(seen) - 1) and len(seen) > 8


def test_a_run_keeps_the_recipe_that_it_was_started_with(train):
    train(recipe="six-layer", steps=5)
    assert train(recipe=None)["recipe"] == "six-layer"


@pytest.mark.parametrize("started_as_paper", [False, True])
def test_the_papers_network_on_other_topics_is_not_called_paper(ttn, source, tmp_path, monkeypatch, started_as_paper):
    monkeypatch.setattr(recipes, "suited_to", lambda images, has_gpu: ("paper", "a large corpus and a GPU"))
    if started_as_paper:
        ttn_fast.ingest(source, tmp_path / "corpus")
        ttn_fast.fit_topics(tmp_path / "corpus", tmp_path / "targets", settings=TINY)
        ttn_fast.train_model(tmp_path / "targets", tmp_path / "model", recipe="paper", settings=TINY)
    finished = ttn("run", source, "--out", tmp_path, *TINY_FLAGS, "--json")
    assert (finished.json["train"]["recipe"], "Recipe: paper-network (" in finished.err) == ("paper-network", True)
    assert not ttn_fast.load(tmp_path / "model").network.has_batch_norm


def test_on_the_papers_topics_it_is(work, tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "suited_to", lambda images, has_gpu: ("paper", "a large corpus and a GPU"))
    ttn_fast.fit_topics(
        work / "corpus", tmp_path / "targets", recipe="paper", settings=TINY | {"topics.min_articles": 2}
    )
    assert ttn_fast.train_model(tmp_path / "targets", tmp_path / "model", settings=TINY)["recipe"] == "paper"


@RECIPES
def test_fp16_follows_fp32_on_the_reference_operators(train, tmp_path, recipe):
    for precision in ("fp16", "fp32"):
        train(precision, recipe, precision=precision, steps=4, batch_size=4, learning_rate=0.005)
    half, full = ([line["loss"] for line in read_jsonl(tmp_path / name / "metrics.jsonl")] for name in ("fp16", "fp32"))
    assert half == pytest.approx(full, rel=0.02)


def test_a_model_needs_nothing_beside_it(work, source, tmp_path):
    model = ttn_fast.load(shutil.copytree(work / "model", tmp_path / "alone"))
    assert model.embed_texts("boats").argmax() == model.embed_images(source.parent / "images/sea-000.jpg").argmax()


def test_raising_steps_without_a_checkpoint_is_refused(train, tmp_path):
    train(steps=3)
    shutil.rmtree(tmp_path / "model/checkpoints")
    with pytest.raises(ttn_fast.InputError, match="checkpoints are gone"):
        train()


def test_every_file_is_as_readable_as_the_umask_says(work):
    assert len({path.stat().st_mode for path in (work / "model").rglob("[!.]*") if path.is_file()}) == 1
