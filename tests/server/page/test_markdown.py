import random

import pytest

from tests.server.page.mocks import Front, listening

INLINE = {
    "*a* **b** ***c*** ~~d~~": "<em>a</em> <strong>b</strong> <em><strong>c</strong></em> "
    "<del>d</del>",
    "**a *b***": "<strong>a <em>b</em></strong>",
    "*a**b**c*": "<em>a<strong>b</strong>c</em>",
    "snake_case_name, 2 * 3 * 4, **open": "snake_case_name, 2 * 3 * 4, **open",
    r"\*a\* `*b*` `` c`d `` `e": "*a* <code>*b*</code> <code>c`d</code> `e",
    "[a **b**](https://x.test/a_(b))": '<a href="https://x.test/a_(b)">a <strong>b</strong></a>',
    "(see http://x.test/a_b).": '(see <a href="http://x.test/a_b">http://x.test/a_b</a>).',
    "<http://x.test>": '<a href="http://x.test">http://x.test</a>',
    "[http://a.test](http://b.test)": '<a href="http://b.test">http://a.test</a>',
    "![cat](http://x.test/c.png)": '<a href="http://x.test/c.png">cat</a>',
    "[a](javascript:alert(1)) [b](data:,x) [c](/tools) [d]": "<span>a</span> <span>b</span> "
    "<span>c</span> [d]",
    "<img src=x onerror=alert(1)>": "&lt;img src=x onerror=alert(1)&gt;",
}
BLOCKS = {
    "# a #\n### b\n#c\n\nd\n===": "<h1>a</h1><h3>b</h3><p>#c</p><h1>d</h1>",
    "a\r\nb\r\n\r\n* * *": "<p>a\nb</p><hr>",
    "• a\n* b": "<ul><li><p>a</p></li><li><p>b</p></li></ul>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "3. a\n  - b\n\n4. c\nd\n\ne": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c\nd</p></li></ol><p>e</p>",
    "````py\n\t<b>\n```\n````\na": "<figure><pre><code>\t&lt;b&gt;\n```</code></pre></figure>"
    "<p>a</p>",
    "- a\n  ```\n   b\n\n  c": "<ul><li><p>a</p><figure><pre><code> b\n\nc</code></pre></figure>"
    "</li></ul>",
    "x\n|a|b|\n|-|-:|\n|c\\|d|e|": "<p>x</p><table><thead><tr><th>a</th>"
    '<th class="right">b</th></tr></thead><tbody><tr><td>c|d</td><td class="right">e</td></tr>'
    "</tbody></table>",
}
CASES = {text: f"<p>{html}</p>" for text, html in INLINE.items()} | BLOCKS

RENDER = """async (text) => {
  const { Markdown } = await import("./page/markdown.js");
  const node = new Markdown().show(text);
  for (const caption of node.querySelectorAll("figcaption")) caption.remove();
  return node.innerHTML.replace(/ (title|target|rel|tabindex)="[^"]*"| class=""/g, "");
}"""
FIRST_MISMATCH = """async (texts) => {
  const { Markdown } = await import("./page/markdown.js");
  for (const text of texts) {
    const streamed = new Markdown();
    for (let end = 1; end <= text.length; end++) {
      const part = text.slice(0, end);
      if (!streamed.show(part).isEqualNode(new Markdown().show(part))) return part;
    }
  }
  return null;
}"""
DEPTH = """async ([head, unit, count, tail]) => {
  const { Markdown } = await import("./page/markdown.js");
  let level = [new Markdown().show(head + unit.repeat(count) + tail.repeat(count) + "x")];
  let depth = 0;
  for (; level.length; depth++) level = level.flatMap((node) => [...node.children]);
  return depth;
}"""


@pytest.fixture(scope="module")
def page(window, fetch):
    with listening(Front(fetch)) as front, window.new_page() as page:
        page.goto(front.url)
        yield page


def test_each_construct(page):
    assert {text: page.evaluate(RENDER, text) for text in CASES} == CASES


def test_streamed_text_looks_like_the_whole_at_every_character(page):
    pieces = ["\n"] * 6 + ["\r\n", "a", " ", "  ", "- ", "1. ", "> ", "# ", "```", "|a|", "|-|"]
    pieces += ["---", "===", "*", "**", "`", "[a](http://b.test)"]
    draw = random.Random(0)
    texts = ["".join(draw.choices(pieces, k=25)) for _ in range(100)]
    assert page.evaluate(FIRST_MISMATCH, [*CASES, "\n".join(BLOCKS), *texts]) is None


def test_hostile_text_ends_with_bounded_nesting(page):
    """At these sizes, quadratic work would take minutes, and unbounded recursion would throw."""
    units = ["> ", "- ", "[", "[a](", '[](a "', "*a ", "_", "`", " ", "#", "|", "\\", "<", "\n"]
    cases = [["", unit, 100_000, ""] for unit in units]
    cases += [["http://a", ".", 300_000, ""], ["# a", " ", 300_000, "#"], ["", "`", 300_000, "a`"]]
    cases += [["", "*a ", 50_000, "a* "], ["", "[", 2000, "](http://a)"]]
    cases += [["a|" * 2000 + "\n" + "-|" * 2000, "\n|", 2000, ""]]
    assert max(page.evaluate(DEPTH, case) for case in cases) < 40
