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
@shared.device
@shared.usual
def search(as_json: bool, **arguments: Any) -> None:
    """Find images or articles by a text or by an image.

    Each line has a distance, a name and a caption or title, the nearest first.
    """
    result = ttn_fast.search(**arguments)
    shared.show(result, as_json, search_lines(result["results"]))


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
@shared.device
@shared.usual
def serve(as_json: bool, **arguments: Any) -> None:
    """Search an INDEX from a web page, or through a JSON API."""

    def announce(started: dict[str, Any]) -> None:
        shared.show(started, as_json, [f"Search {started['images']:,} images at {started['url']} (Ctrl-C stops)."])

    ttn_fast.serve_index(**arguments, on_ready=announce)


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
