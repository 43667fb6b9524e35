"""How a classifier and a prediction show themselves in a notebook."""

import base64
import io
from typing import Any

from cnaps.features.given import Rows
from cnaps.features.pixels import Pixels

SHOWN = 24
"""The most images of a prediction, and the most classes of a classifier, that are shown."""

_EXAMPLES = 6
_SIDE = 96

# The class keeps MathJax from reading a label between dollar signs as a formula.
_TEMPLATE = """\
<div class="tex2jax_ignore mathjax_ignore"><p>{{ title }}</p>
<div style="display: flex; flex-wrap: wrap; gap: 12px">
{% for pictures, name, note in cards %}<figure style="margin: 0; overflow-wrap: anywhere">
{% for picture in pictures %}<img alt="{{ name }}" src="data:image/jpeg;base64,{{ picture }}" \
style="display: inline; height: {{ side }}px; margin: 0 2px 0 0">{% endfor %}
<figcaption><b>{{ name }}</b> {{ note }}</figcaption></figure>
{% endfor %}</div>{% if more > 0 %}<p>and {{ more }} more</p>{% endif %}</div>"""


def classifier_html(
    title: str, classes: list[Any], accuracy: float | None, labels: list[Any], pixels: Pixels | None
) -> str:
    """`labels` and `pixels` are the examples'."""
    cards = []
    for name in classes[:SHOWN]:
        members = [position for position, label in enumerate(labels) if label == name]
        cards.append((_pictures(pixels, members[:_EXAMPLES]), name, f"({len(members)})" if members else ""))
    return _html(
        title if accuracy is None else f"{title}, held-out accuracy {accuracy:.0%}", cards, len(classes)
    )


def prediction_html(prediction: Any, pixels: Pixels | None) -> str:
    confidences, columns = (values.tolist() for values in prediction.log_probs[:SHOWN].exp().max(1))
    cards = [
        (_pictures(pixels, [row]), prediction.labelling.names[column], f"{confidence:.0%}")
        for row, (confidence, column) in enumerate(zip(confidences, columns, strict=True))
    ]
    return _html(repr(prediction), cards, len(prediction))


def _html(title: str, cards: list[Any], count: int) -> str:
    from jinja2 import Template

    html = Template(_TEMPLATE, autoescape=True).render(
        title=title, cards=cards, more=count - SHOWN, side=_SIDE
    )
    return html.encode(errors="replace").decode()  # a folder's name need not be UTF-8


def _pictures(pixels: Pixels | None, positions: list[int]) -> list[str]:
    """Thumbnails as JPEG in base64. An image that was closed or deleted since is left out."""
    if pixels is None or isinstance(pixels, Rows):
        return []
    encoded = []
    for position in positions:
        try:
            picture, file = pixels.picture(position)[0], io.BytesIO()
        except (OSError, ValueError):
            continue
        picture.thumbnail((2 * _SIDE, _SIDE))
        picture.save(file, "JPEG", quality=85)
        encoded.append(base64.b64encode(file.getvalue()).decode())
    return encoded
