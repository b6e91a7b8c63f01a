"""MediaWiki dumps for tests."""

from xml.sax.saxutils import escape

HEAD = """<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/" xml:lang="de"><siteinfo>
<base>https://de.wikipedia.org/wiki/Wikipedia:Hauptseite</base>
<namespaces><namespace key="0" /><namespace key="1">Diskussion</namespace><namespace key="6">Datei</namespace>
</namespaces></siteinfo>
"""


def page(title, *revisions, about="<ns>0</ns>"):
    texts = "".join(f"<revision><comment>An edit</comment><text>{escape(text)}</text></revision>" for text in revisions)
    return f"<page><title>{title}</title>{about}{texts}</page>\n"


def dump(*pages):
    return HEAD + "".join(pages) + "</mediawiki>\n"
