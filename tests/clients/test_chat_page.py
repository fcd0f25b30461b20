"""The server's chat page, in headless Chromium. With TENSORWELD_SCREENSHOTS=DIR, each test leaves a picture there."""

import os
import urllib.request
from pathlib import Path

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from conftest import KEY, ROOT, serving
from scripted import scripted_model

FIXTURES = ROOT / "tests/fixtures"
MARKDOWN = [
    "## Plan\n\nIt is **very** *simple*, with `a_b < c`, snake_case_name and 2 * 3 * 4. See [this](https://a.test/b).",
    "\n\n1. First\n   - inner\n   - ~~gone~~\n2. Second\n\n> Quoted\n\n```rust\nfn main() {\n",
    "    let x = **y;\n}\n```\n\n| Name | Size |\n|---|--:|\n| 盆栽 | 42 |",
]
HTML = [
    "<script>document.title = 'ran'</script> <img src=x onerror=\"document.title = 'ran'\"> <b>bold</b> &amp;",
    " [link](javascript:alert(1))",
]
SCRIPTS = [
    ["<0x4D>", "<think>\nThey want a plan.", " Keep it short.\n</think>\n\n", *MARKDOWN],
    [
        "<0x48>",
        "<think>\n<i>thought</i>\n</think>\n\n",
        *HTML,
        "\n\n![picture](/health.png) ![far](https://a.test/c.png)",
    ],
    ["<0x52>", "It is", " sunny."],
    # It never ends, since its last token is its cue.
    ["<0x4C>", "la ", "<0x4C>"],
]


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, server, key=KEY):
        self.browser.get(server.url)
        self.wait(lambda: self.one("#key").is_displayed())
        self.enter_key(key)

    def enter_key(self, key):
        self.one("#key").clear()
        self.one("#key").send_keys(key, Keys.ENTER)
        self.wait(lambda: self.all("#model option") or "wrong" in self.one("#notice").text)

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.all(selector)[-1]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
        return self.browser.execute_script(script, selector)

    def wait(self, condition):
        WebDriverWait(self.browser, 60, poll_frequency=0.05).until(lambda _: condition())

    def settle(self):
        self.wait(lambda: self.one("#send").text == "Send")

    def say(self, text):
        self.one("#message").send_keys(text, Keys.ENTER)
        self.settle()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(scripted_model(tmp_path_factory.mktemp("page") / "script.gguf", SCRIPTS), "--threads", "1") as server:
        yield server


@pytest.fixture
def page(browser, request):
    yield Page(browser)
    if folder := os.environ.get("TENSORWELD_SCREENSHOTS"):
        browser.save_screenshot(Path(folder) / f"{request.node.name}.png")
    # The browser logs each refused request. It would also log a fault of the script, or a breach of the policy.
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(url.startswith(f"{browser.current_url}v1/") for url in fetched)
    browser.execute_script("sessionStorage.clear()")


def test_a_reply_has_markdown_reasoning_and_speeds(page, server):
    page.open(server)
    page.say("Make a plan, in M")
    assert page.texts(".reasoning div") == ["They want a plan. Keep it short."]
    assert not page.one(".reasoning div").is_displayed()
    assert page.texts(".answer > p") == ["It is very simple, with a_b < c, snake_case_name and 2 * 3 * 4. See this."]
    parts = ["h2", "strong", "em", "p code", "ol > li > ul > li", "del", "blockquote", "pre", "th", "td.align-right"]
    assert [page.texts(f".answer {part}") for part in parts] == [
        ["Plan"],
        ["very"],
        ["simple"],
        ["a_b < c"],
        ["inner", "gone"],
        ["gone"],
        ["Quoted"],
        ["fn main() {\n    let x = **y;\n}"],
        ["Name", "Size"],
        ["42"],
    ]
    assert page.one(".answer a").get_attribute("href") == "https://a.test/b"
    assert "reply 6 tokens at " in page.one(".speeds").text
    page.one(".reasoning summary").click()
    assert page.one(".reasoning div").is_displayed()


def test_html_stays_text(page, server):
    page.open(server)
    page.say("<u>mine</u> H")
    assert page.texts(".user, .reasoning div") == ["<u>mine</u> H", "<i>thought</i>"]
    assert page.texts(".answer p") == ["".join(HTML), "![picture](/health.png) far"]
    assert (page.all("#turns :is(script, img, b, i, u)"), page.browser.title) == ([], "tensorweld")
    assert [link.get_attribute("href") for link in page.all("#turns a")] == ["https://a.test/c.png"]

    policy = urllib.request.urlopen(server.url).headers["content-security-policy"]
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy


def test_a_reply_streams_until_it_is_stopped(page, server):
    page.open(server)
    page.one("#message").send_keys("L", Keys.ENTER)
    page.wait(lambda: page.texts(".answer")[0].startswith("la Lla Lla L"))
    assert page.one("#send").text == "Stop"
    page.one("#send").click()
    page.settle()
    assert page.one(".speeds").text == "Stopped"
    page.wait(lambda: "end=left" in server.log.read_text())


def test_a_conversation_keeps_its_turns_and_a_refused_message_comes_back(page, server):
    def prompt_tokens():
        return int(page.one(".speeds").text.split()[1])

    page.open(server)
    page.say("R")
    first = prompt_tokens()
    page.say("refuse")
    assert "That is refused." in page.one("#notice").text
    assert (page.one("#message").get_property("value"), len(page.all("article"))) == ("refuse", 2)
    page.say(" R")
    second = prompt_tokens()
    page.one(".retry").click()
    page.settle()
    assert (page.texts(".answer"), prompt_tokens()) == (["It is sunny."] * 2, second)
    assert second > first

    page.one("#new").click()
    page.one("#open-settings").click()
    page.one("#system").send_keys("Be brief.")
    page.one("#limit").send_keys("1", Keys.ENTER)
    page.say("R")
    assert page.texts(".answer") == ["It is"]
    assert "cut off" in page.one(".speeds").text
    # The system message has two special tokens, and a token for each byte.
    assert prompt_tokens() == first + 2 + len("system\nBe brief.\n")


def test_the_key_is_asked_for_until_it_is_right_and_outlasts_a_reload(page, server):
    page.open(server, key="mistaken")
    assert page.one("#key").is_displayed()
    page.one("#key").clear()
    page.one("#key").send_keys(KEY, Keys.ENTER)
    page.wait(lambda: page.texts("#model option") == ["script"])
    page.browser.refresh()
    page.say("R")
    assert page.texts(".answer") == ["It is sunny."]
    page.one("#open-settings").click()


def test_an_image_reaches_the_model(page):
    flags = ["--mmproj", FIXTURES / "images/bonsai2-tied.mmproj.gguf", "-n", "4", "--temperature", "0"]
    with serving(FIXTURES / "models/bonsai2-tied.gguf", *flags) as server:
        page.open(server)
        page.say("What is this?")
        without_image = int(page.one(".speeds").text.split()[1])
        page.one("#new").click()
        page.one("#files").send_keys(str(FIXTURES / "images/files/palette.png"))
        page.wait(lambda: page.all("#attachments img"))
        page.say("What is this?")
        assert page.one(".user img").get_property("naturalWidth") > 0
        assert int(page.one(".speeds").text.split()[1]) > without_image + 2
