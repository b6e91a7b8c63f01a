"""The commands that make a corpus, targets, a model and an index."""

import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared
from ttn_fast.cli.search import search_lines
from ttn_fast.utils.log import counted
from ttn_fast.utils.parallel import is_follower

# openpyxl names each style and extension that it passes over. Only the command line may change the process's filters.
warnings.filterwarnings("ignore", module="openpyxl")

_exclude = click.option(
    "--exclude",
    metavar="PATTERN",
    multiple=True,
    help="Pass over a folder's files that match, as in a .gitignore: 'drafts/', '*.png'. Repeatable.",
)
_approximate = click.option(
    "--approximate/--no-approximate",
    default=None,
    help="Add a faiss index, to search millions of rows fast but not exactly. By default, as the INDEX has it.",
)


@click.command("ingest")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@shared.output("CORPUS")
@click.option("--text-only", is_flag=True, help="Keep no pictures: a corpus for `topics` alone.")
@shared.source
@_exclude
@shared.download
@shared.recipe
@shared.usual
def ingest(as_json: bool, **arguments: Any) -> None:
    """Pack illustrated articles into a CORPUS.

    A SOURCE is a table (CSV, TSV, Excel, JSONL or Parquet), a folder of HTML or Markdown pages, a folder of image and
    text pairs, a Kiwix ZIM, a MediaWiki XML dump, WebDataset tars, WIT's Parquet, or one of the paper's sets.

    The same command resumes. Under torchrun or in a SLURM array, each process takes a shard.
    """
    from ttn_fast.corpus.ingest import describe

    result = ttn_fast.ingest(**arguments)
    shared.show(result, as_json, [describe(result, Path(arguments["out"]))])


@click.command("topics")
@click.argument("corpus")
@shared.output("TARGETS")
@shared.recipe
@shared.seed
@shared.usual
def topics(as_json: bool, **arguments: Any) -> None:
    """Fit the topic model, and store each article's topics."""
    result = ttn_fast.fit_topics(**arguments)
    shared.show(result, as_json, topics_lines(result))


def topics_lines(result: dict[str, Any]) -> Iterator[str]:
    yield from (f"topic {number:>2}  {' '.join(words)}" for number, words in enumerate(result["topics"]))
    yield f"{counted(result['articles'], 'article')}, {counted(result['vocabulary'], 'word')}."
    if wordless := result["articles_without_known_words"]:
        yield f"Articles with no known word, which training leaves out: {wordless:,}."


@click.command("targets")
@click.argument("corpus")
@click.argument("vectors")
@shared.output("TARGETS")
@click.option("--per", metavar="NAME", default="article", help="What each vector describes: an article or an image.")
@click.option(
    "--key",
    metavar="NAME",
    help="The column that names each row's article, or `none` to match by position. By default it is recognised.",
)
@click.option("--column", metavar="NAME", help="The column of vectors, or a pattern such as 'topic_*', if not clear.")
@click.option(
    "--metric", metavar="NAME", default="auto", help="kl for distributions, cosine for embeddings, or auto to tell."
)
@click.option("--language", metavar="CODE", default="auto", help="As topics.language, for the joint head's words.")
@shared.usual
def targets(as_json: bool, **arguments: Any) -> None:
    """Take vectors of your own in the place of topics.

    VECTORS is a .npy array with a row for each row of CORPUS/articles.parquet, which has the articles' texts. Or it is
    a Parquet file, in any order if a column holds the articles' names. A vector of zeros leaves its article out.
    """
    result = ttn_fast.import_targets(**arguments)
    shared.show(result, as_json, targets_lines(result))


def targets_lines(result: dict[str, Any]) -> Iterator[str]:
    kind = "distributions, compared by KL" if result["metric"] == "kl" else "embeddings, compared by cosine"
    matched = f"the column {result['key']!r}" if result["key"] else "position"
    yield f"{result['vectors']:,} {result['per']}s have vectors of {result['dimensions']:,} numbers: {kind}."
    yield f"They were matched by {matched}."
    if lacking := result["articles_without_vectors"]:
        yield f"Articles with no vector, which training leaves out: {lacking:,}."
    if unused := result["rows_unused"]:
        yield f"Rows that repeat another, or name nothing in the corpus: {unused:,}."


@click.command("train")
@click.argument("targets")
@shared.output("MODEL")
@shared.recipe
@shared.device
@shared.seed
@shared.usual
def train(as_json: bool, **arguments: Any) -> None:
    """Train the network. The same command resumes."""
    result = ttn_fast.train_model(**arguments)
    if not is_follower():
        shared.show(result, as_json, train_lines(result))


def train_lines(result: dict[str, Any]) -> Iterator[str]:
    """A model of format 1 has no baselines, and one from a user's own loop has no steps."""
    if steps := result.get("steps"):
        figures = {"loss": "loss {:.3f}", "images_per_second": "{:,.0f} images/s"}
        known = [form.format(result[key]) for key, form in figures.items() if result[key] is not None]
        yield f"Trained for {counted(steps, 'step')}: {', '.join(known)}."
        kept = result.get("kept_step", steps)
        why = "the last" if kept == steps else "which did best on the held-out pictures"
        yield f"Kept the weights of step {kept:,}, {why}."
    if (loss := result["held_out_loss"]) is None:
        return
    if (baseline := result.get("baseline_loss")) is None:
        yield f"Held-out loss: {loss:.3f}."
        return
    verdict = "better" if result.get("sure_gain") else "not clearly better" if loss < baseline else "no better"
    yield f"Held-out loss: {loss:.3f}, {verdict} than the {baseline:.3f} of always guessing the mean target."
    if (chance := result["chance_recall"]) < 1:  # or else all the pictures fit into the first ten
        yield (
            f"Held-out recall: {result['held_out_recall']:.1%} of searches find their picture in the first 10 of "
            f"{result['images_held_out']:,}. Chance would give {chance:.1%}."
        )


@click.command("embed")
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@shared.output("INDEX")
@click.option(
    "--layer",
    metavar="NAME",
    multiple=True,
    help="pool5, fc6, fc7, prob or joint. By default those that a text can search: prob and joint. Repeatable.",
)
@click.option("--float16", is_flag=True, help="Store vectors at half the size.")
@click.option("--fps", default=1.0, help="Frames to take from each second of video. 0 passes over videos.")
@_exclude
@_approximate
@click.option("--batch-size", type=int, help="Images at a time. By default the device decides.")
@click.option(
    "--precision",
    metavar="NAME",
    default="auto",
    help="auto, fp32, bf16, fp16, or int8 for a transformer backbone on a CPU.",
)
@click.option("--loader", metavar="NAME", default="auto", help="What decodes the pictures: auto, dali, nvjpeg or cpu.")
@shared.device
@shared.usual
def embed(as_json: bool, layer: tuple[str, ...], **arguments: Any) -> None:
    """Embed pictures and videos into an INDEX.

    MODEL is a folder, or a name on Hugging Face as owner/name[@revision]. It may be a published model, such as
    google/siglip-base-patch16-224, which needs no training.
    An INPUT is a picture, a video, a tar, a folder of these, a .txt list of them, or a CORPUS.
    The same command resumes, and later embeds only what is new or changed.
    """
    result = ttn_fast.build_index(layer=layer or None, **arguments)
    shared.show(result, as_json, embed_lines(result, Path(arguments["out"])))


def embed_lines(result: dict[str, Any], index: Path) -> Iterator[str]:
    if result.get("unfinished"):
        yield f"{index}: this process's shard is done. The last process to finish completes the index."
        return
    layers = ", ".join(f"{dimensions:,} numbers from {layer}" for layer, dimensions in result["layers"].items())
    yield f"{index}: {counted(result['rows'], 'image')}, each as {layers}."
    if result["skipped"]:
        yield f"Skipped as unreadable: {result['skipped']:,}; see {index / 'skipped.jsonl'}."
    if result["other_files"]:
        yield f"Files passed over by their suffix: {result['other_files']:,}."
    if passed_over := ", ".join(f"{count:,} {reason}" for reason, count in result["passed_over"].items()):
        yield f"Passed over: {passed_over}; see {index / 'skipped.jsonl'}."


@click.command("run")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@shared.output("DIR")
@click.option("--update", is_flag=True, help="If the source has changed, keep the model and update only the index.")
@shared.source
@_exclude
@shared.download
@shared.recipe
@_approximate
@shared.device
@shared.seed
@shared.usual
def run(as_json: bool, **arguments: Any) -> None:
    """Ingest, fit topics, train and embed.

    A SOURCE is a table of captions, a saved website, or anything else in `ttn ingest --help`. DIR gets corpus,
    targets, model and index. A stage that is up to date is skipped, and training resumes.

    To search new pages or rows without training again, add --update to the same command.
    """
    result = ttn_fast.run(**arguments)
    shared.show(result, as_json, run_lines(result, Path(arguments["out"])))


def run_lines(result: dict[str, Any], out: Path) -> Iterator[str]:
    from ttn_fast.corpus.ingest import describe
    from ttn_fast.corpus.updated import UPDATED

    topics = result["topics"].get("topics")  # `--update` also keeps a model of given targets, which have none
    if updated := result.get("update"):
        yield describe(updated, out / UPDATED)
        yield f"The model was trained on the {counted(result['ingest']['images'], 'image')} of {out / 'corpus'}."
    else:
        yield from (topics_lines if topics else targets_lines)(result["topics"])
        yield from train_lines(result["train"])
    yield from embed_lines(result["embed"], out / "index")
    if result["ingest"]["dropped"] and not updated:  # it was said long ago, and has scrolled away
        yield describe(result["ingest"], out / "corpus")
    example = " ".join(topics[0][:2]) if topics else "WORDS"
    index = shlex.quote(str(out / "index"))
    yield f"Try: ttn search {index} --text {shlex.quote(example)}\n or: ttn serve {index}"


@click.command("demo")
@shared.output("DIR", default="ttn-demo")
@shared.device
@shared.seed
@shared.usual
def demo(as_json: bool, **arguments: Any) -> None:
    """Run the whole flow offline, on a synthetic corpus."""
    result = ttn_fast.demo(**arguments)
    shared.show(result, as_json, demo_lines(result, Path(arguments["out"])))


def demo_lines(result: dict[str, Any], out: Path) -> Iterator[str]:
    *report, next_step = run_lines(result, out)
    yield from report
    for query, results in result["searches"].items():
        yield f'\n"{query}" finds:'
        yield from search_lines(results)
    yield f"\nThese pictures are synthetic, and lie in {out / 'synthetic'}."
    yield next_step
