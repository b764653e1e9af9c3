from xml.etree import ElementTree

import pytest

from ferrule.train import Step
from ferrule.train.curve import draw_curve

SVG = "{http://www.w3.org/2000/svg}"


def test_a_files_name_stays_text():
    picture = draw_curve([Step(1, 2.0, 0, 0, 1)], "</text><script>&\x01\udce9.gguf").encode()
    title = ElementTree.fromstring(picture).find(f"{SVG}title").text
    assert title == "Loss of </text><script>&\ufffd\ufffd.gguf"


@pytest.mark.parametrize(("count", "top"), [(1, 0.0), (7, 3e38), (20_000, 4.2)])
def test_every_point_is_inside_the_picture(count, top):
    history = [Step(n, top / n, 0, 0, 1, top if n == count else None) for n in range(1, count + 1)]
    lines = ElementTree.fromstring(draw_curve(history, "a")).findall(f"{SVG}polyline")
    points = [point.split(",") for line in lines for point in line.get("points").split()]
    assert len(lines) == 2
    assert len(points) <= 701
    assert all(0 < float(x) < 800 and 0 < float(y) < 440 for x, y in points)
