"""A corpus's language is detected, said and kept."""

import pytest
from tiny import write_jsonl

import ttn_fast
from ttn_fast import InputError
from ttn_fast.corpus.store import Corpus
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.language import as_setting, detect, sample

GERMAN = ["Ein Hund läuft am Strand", "Zwei Kinder spielen im Garten", "Die alte Brücke über dem Fluss"]
ENGLISH = ["A dog runs on the beach", "Two children play in the garden", "The old bridge over the river"]
FEW = {"topics.count": 2, "topics.passes": 1}


@pytest.mark.parametrize(
    ("language", "captions"),
    [
        ("en", ENGLISH),
        ("de", GERMAN),
        ("de", [f"{caption.upper()} https://example.org/the/old/photos/of/the/week" for caption in GERMAN]),
        ("fr", ["Un chien court sur la plage", "Deux enfants jouent au jardin", "Le vieux pont sur la rivière"]),
        ("ru", ["Собака бежит по пляжу", "Двое детей играют в саду", "Старый мост через реку"]),
        ("zh", ["一只狗在海滩上奔跑", "两个孩子在花园里玩耍", "河上的老桥"]),
        ("ja", ["浜辺を走る犬", "庭で遊ぶ二人の子ども", "川にかかる古い橋"]),
        ("ko", ["해변을 달리는 개", "정원에서 노는 두 아이", "강 위의 오래된 다리"]),
        ("none", ["สุนัขวิ่งบนชายหาด", "เด็กสองคนเล่นในสวน", "สะพานเก่าข้ามแม่น้ำ"]),
        ("en", ["sunset beach palm", "Rio de Janeiro", "Napoli pizza", "La Paz"] * 20),
        ("en", ["IMG 0012", "12"]),
        ("en", []),
    ],
)
def test_short_captions_tell_their_language_and_names_do_not(language, captions):
    assert as_setting(detect(captions)) == language


def ingested(folder, texts):
    table = write_jsonl(folder / "texts.jsonl", [{"text": f"{text} {number}"} for number, text in enumerate(texts)])
    ttn_fast.ingest(table, folder / "corpus", text_only=True)
    return folder / "corpus"


def test_the_sample_is_from_all_over_the_corpus(tmp_path):
    corpus = Corpus(Artefact.open(ingested(tmp_path, ENGLISH * 100 + GERMAN * 300), "corpus"))
    assert detect(sample(corpus)) == "de"


def test_stored_topics_keep_their_language_until_another_is_asked_for(tmp_path, capsys):
    corpus, out = ingested(tmp_path, GERMAN * 4), tmp_path / "targets"

    def language(settings, **options):
        ttn_fast.fit_topics(corpus, out, settings=FEW | {"topics.count": "auto"} | settings, **options)
        return Artefact.open(out, "targets").settings["topics.language"]

    assert language({"topics.language": "en"}) == "en"
    assert "--set topics.language=de" in capsys.readouterr().err
    assert language({}) == language({}, overwrite=True) == "en"
    with pytest.raises(InputError, match=r"topics\.language"):
        language({"topics.language": "auto"})
    assert language({"topics.language": "auto"}, overwrite=True) == language({}) == "de"
    assert "Language: de (detected)" in capsys.readouterr().err
