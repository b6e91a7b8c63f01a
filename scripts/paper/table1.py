"""Table 1: a model for each text embedding of CORPUS, judged by SVMs on VOC. The same command resumes."""

from collections.abc import Sequence
from pathlib import Path

import click
from study import TOPICS, Study, check_voc, chosen, conditions, is_pretrained, only, script

from ttn_fast.evaluate.result import footnotes, grid

LAYERS = ["pool5", "fc6", "fc7"]
PAPER = {  # on ImageCLEF
    ("lda", TOPICS): (47.4, 48.1, 48.5),
    ("word2vec", 40): (44.1, 45.1, 36.9),
    ("word2vec", 300): (41.1, 36.6, 32.2),
    ("doc2vec", 40): (41.8, 40.0, 33.3),
    ("doc2vec", 300): (43.7, 35.4, 33.1),
    ("glove", 40): (41.6, 40.6, 34.7),
    ("glove", 300): (36.2, 30.3, 29.4),
    ("fasttext", 40): (45.3, 46.2, 38.7),
    ("fasttext", 300): (40.4, 34.5, 34.0),
}


def table1(study: Study, voc: Path, only: Sequence[str] = ()) -> None:
    check_voc(voc)
    embeddings, results = chosen(only, PAPER), {}
    for name, (method, count) in embeddings.items():
        model = study.model(method, count)
        untrained = method == "lda" and not is_pretrained(model)
        results[name] = model, study.evaluate("voc-svm", model, voc, layers=LAYERS, untrained=untrained)
    if only:
        return
    model, of_lda = results[f"lda-{TOPICS}"]
    scores = {name: result["map"] for name, (_, result) in results.items()}
    paper = {name: dict(zip(LAYERS, PAPER[each], strict=True)) for name, each in embeddings.items()}
    record = {"task": "table1", "map": scores, "untrained": of_lda["untrained"]} | conditions(model, of_lda)
    record["paper"] = paper if record["official_data"] else {}
    rows = [*scores.items(), *([("untrained", record["untrained"])] if record["untrained"] else [])]
    rows += [(f"the paper's, {name}", row) for name, row in record["paper"].items()]
    study.save("table1", record, [*grid("VOC test, mAP %", LAYERS, rows), *footnotes(record)])


main = script(click.argument("voc", type=Path), only)(table1)

if __name__ == "__main__":
    main()
