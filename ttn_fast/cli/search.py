"""The commands that query an index or a model."""

from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared

_CAPTION = 100  # characters


@click.command("search")
@click.argument("index")
@click.option("--text", help="Words to search for.")
@click.option("--image", metavar="FILE", help="A picture to search for.")
@click.option("-k", default=10, help="Number of results.")
@click.option("--find", type=click.Choice(["images", "articles"]), default="images", help="What to return.")
@click.option(
    "--layer", metavar="NAME", help="Which of the index's layers a picture is compared in. By default, its first."
)
@click.option(
    "--by",
    type=click.Choice(["auto", "words", "joint", "topics"]),
    default="auto",
    help="What a text is matched by: keywords, the model's joint layer, or its topics. auto fuses words and model.",
)
@click.option("--in", "folder", metavar="FOLDER", help="Search only the pictures in this folder, tar or video.")
@click.option("--exact", is_flag=True, help="Pass over the approximate index, if there is one.")
@shared.device
@shared.usual
def search(as_json: bool, **arguments: Any) -> None:
    """Find images or articles by a text or by an image.

    Each line has a distance, a name and a caption or title, the nearest first.
    """
    result = ttn_fast.search(**arguments)
    note = ["The search was approximate, and may have missed a nearer picture. --exact misses none."]
    shared.show(result, as_json, [*search_lines(result["results"]), *note * result["approximate"]])


def search_lines(results: list[dict[str, Any]]) -> Iterator[str]:
    for hit in results:
        caption = hit.get("caption", "").partition("\n")[0]
        caption = caption if len(caption) <= _CAPTION else f"{caption[: _CAPTION - 1]}…"
        about = f"at {_clock(hit['time'])}" if "time" in hit else caption or hit.get("title", hit.get("url", ""))
        yield f"{hit['distance']:7.4f}  {hit['name']}  {about if about != hit['name'] else ''}".rstrip()


def _clock(time: float) -> str:
    minutes, hundredths = divmod(round(time * 100), 6000)
    return f"{minutes // 60}:{minutes % 60:02}:{hundredths / 100:05.2f}".removesuffix(".00")


@click.command("serve")
@click.argument("index")
@click.option("--port", default=8000, help="0 takes any free one.")
@click.option("--host", default="127.0.0.1", help="The address to listen on. 0.0.0.0 lets other machines in.")
@click.option("--allow-host", "allow_hosts", metavar="NAME", multiple=True, help="A name to answer to. Repeatable.")
@click.option("--no-token", is_flag=True, help="Let other machines in without a token.")
@shared.device
@shared.usual
def serve(as_json: bool, **arguments: Any) -> None:
    """Search an INDEX from a web page, or through a JSON API."""

    def announce(started: dict[str, Any]) -> None:
        shared.show(started, as_json, [f"Search {started['images']:,} images at {started['url']} (Ctrl-C stops)."])

    ttn_fast.serve_index(**arguments, on_ready=announce)


@click.command("duplicates")
@click.argument("index")
@shared.usual
def duplicates(as_json: bool, index: str) -> None:
    """List the groups of near-copies in an INDEX.

    They may be resized, recompressed or lightly cropped. Nothing is deleted.
    """
    result = ttn_fast.find_duplicates(index)
    shared.show(result, as_json, duplicates_lines(result))


def duplicates_lines(result: dict[str, Any]) -> Iterator[str]:
    for group in (groups := result["groups"]):
        names = [picture["name"] for picture in group]
        is_plain = len(set(names)) == len(names)  # two corpora may have one name for two files
        yield from names if is_plain else (f"{each['name']}  {each.get('path', '')}".rstrip() for each in group)
        yield ""
    held = f"{len(groups):,} group{'s' * (len(groups) != 1)} of near-copies, with {sum(map(len, groups)):,} of"
    yield f"{held if groups else 'No near-copies among'} {result['compared']:,} pictures."
    if result["frames"]:
        yield f"Videos are not compared, so {result['frames']:,} frames were passed over."
    if result["approximate"]:
        yield "The search was approximate, and may have missed a copy."


@click.command("annotate")
@click.argument("model")
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@shared.device
@shared.usual
def annotate(as_json: bool, **arguments: Any) -> None:
    """Show an image's topics and likeliest words."""
    result = ttn_fast.annotate(**arguments)
    shared.show(result, as_json, annotate_lines(result))


def annotate_lines(result: dict[str, Any]) -> Iterator[str]:
    from ttn_fast.index.backends import backend

    style = "4.0%" if backend(result["measure"]).compares_distributions else "+.2f"
    for image in result["images"]:
        yield f"{image['name']}: {' '.join(image['words'])}"
        for topic in image["topics"]:
            yield f"  {topic['weight']:{style}}  topic {topic['topic']:>2}  {' '.join(topic['words'])}"
