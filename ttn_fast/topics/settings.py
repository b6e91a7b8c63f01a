from dataclasses import dataclass
from typing import Literal

from ttn_fast.config import Settings, setting


@dataclass(frozen=True)
class TopicSettings(Settings):
    section = "topics"

    method: Literal["lda", "word2vec", "doc2vec", "fasttext", "glove"] = setting("lda", "How a text becomes a vector.")
    count: int = setting(40, "Number of topics, or of the vectors' dimensions.", least=2, most=4096)
    passes: int | Literal["auto"] = setting(
        "auto", "Passes over the corpus. `auto` is 20 for LDA and 50 for vectors, and fewer for a large one.", least=1
    )
    min_articles: int | Literal["auto"] = setting(
        "auto", "Drop words found in fewer articles. `auto` is one in 1,000, between 2 and 20.", least=1
    )
    max_share: float = setting(0.5, "Drop words found in a larger share of the articles.", least=0, most=1)
    max_words: int = setting(100_000, "Keep at most this many words, the most widespread.", least=1)
    language: str = setting("en", "The code of the lemmatiser and the stop words, or `none` for neither.")
    alpha: float | Literal["auto"] = setting(
        0.2, "LDA's prior on an article's topics. Larger is smoother. `auto` is 1 / count.", least=1e-4
    )
    start: Literal["nmf", "random"] = setting(
        "nmf", "Where LDA starts. `nmf` finds clearer topics, above all in a small corpus."
    )
