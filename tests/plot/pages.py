"""Inputs and readers that the report's tests share."""

import base64
from xml.etree import ElementTree

# Markup, a template tag, mathtext that does not parse, a control character and a script that matplotlib's font lacks.
HOSTILE_TEXT = "</style><script>'\"{{7*7}}$\\x$\x01東"


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


def create_hostile_tables(con):
    """Creates a source and a model whose names, column names and values contain HOSTILE_TEXT. Returns their names."""
    source, model = "source <b>&'", "model <b>&'"
    con.execute(
        f"""CREATE TABLE {quote_identifier(source)} AS
            SELECT $text || id AS id, age AS {quote_identifier(HOSTILE_TEXT)}, spend, $text || id % 3 AS plan
            FROM customers""",
        {"text": HOSTILE_TEXT},
    )
    con.execute(f"CREATE TABLE {quote_identifier(model)} AS FROM mixture_fit(?, k := 3)", [source])
    return source, model


def get_text(element):
    return " ".join(element.get_text().split())


def read_rows(element, selector):
    return [[get_text(cell) for cell in row.select("th, td")] for row in element.select(selector)]


def read_sizes(page):
    """Returns the overview's row count of each cluster, and under None that of the rows in no cluster."""
    rows = read_rows(page, "#sizes tbody tr")
    return {int(number) if number.isdigit() else None: int(size.replace(",", "")) for number, *_, size in rows}


def read_image_texts(image):
    """Returns the text elements of an SVG image. Raises an error unless it is well-formed XML."""
    root = ElementTree.fromstring(base64.b64decode(image["src"].removeprefix("data:image/svg+xml;base64,")))
    return [element.text for element in root.iterfind(".//{*}text")]
