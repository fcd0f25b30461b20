"""The HTML dump, in headless Chromium."""

import json
import subprocess
import sys

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from conftest import BINARY, ROOT

MODELS = ROOT / "tests/fixtures/models"
HOSTILE = "</script><b>"


def dump(source, *flags):
    return subprocess.run([BINARY, "dump", source, *flags], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def show(browser, tmp_path):
    def show(source, *flags):
        dump(source, "--out", tmp_path / "page.html", *flags)
        browser.get((tmp_path / "page.html").as_uri())
        return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)

    yield show
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_layers_fold_and_a_step_shows_how_it_was_made(browser, show, tmp_path):
    maker = [sys.executable, ROOT / "oracle/make_benchmark.py", "--hollow", "--formats", "pq2_0"]
    subprocess.run([*maker, "--out", tmp_path / "27b"], check=True)
    find = show(tmp_path / "27b-pq2_0.gguf", "--device", "cuda")
    # The first of its 48 delta nets also rotates the embedding back.
    assert "47 layers alike" in [fold.text for fold in find("#steps summary b")]

    find("#search")[0].send_keys("BLK.1.ffn_gate.weight")
    [step] = find("#steps .step")
    step.click()
    WebDriverWait(browser, 10).until(lambda _: "blk.1.ffn_gate" in find("#detail")[0].text)
    assert {"What went into it", "Why fusion stopped", "Buffers", "Generated source"} <= {
        heading.get_attribute("textContent") for heading in find("#detail h3")
    }
    assert all(text in find("#detail")[0].text for text in ["blk.1.ffn_up.linear", "sigmoid", "__global__"])


def test_a_name_stays_text(browser, show, tmp_path):
    stored = tmp_path / "graph.json"
    stored.write_text(dump(MODELS / "llama-f16.gguf", "--stage", "graph", "--json").replace("token_embd", HOSTILE))
    find = show(stored)
    find("#search")[0].send_keys(HOSTILE)
    step = next(step for step in find("#steps .step") if HOSTILE in step.text)
    step.click()
    WebDriverWait(browser, 10).until(lambda _: HOSTILE in find("#detail")[0].text)
    assert (len(find("script")), find("b")) == (2, [])


def test_a_profile_shows_each_steps_time_and_its_names_stay_text(browser, show, tmp_path):
    model = MODELS / "llama-f16.gguf"
    measured = subprocess.run([BINARY, "profile", model, "--device", "cpu", "-r", "1", "--json"], capture_output=True)
    profile = json.loads(measured.stdout) | {"model": HOSTILE, "wall_seconds": 2.0}
    slow = next(step for step in profile["steps"] if step["name"] == "blk.1.ffn_down.linear")
    slow |= {"seconds": 1.5, "ideal_seconds": 0.375}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    find = show(model, "--device", "cpu", "--profile", tmp_path / "profile.json")
    assert find("#profile")[0].text.startswith(HOSTILE)
    assert find("#profile *") == []

    worst = find("#steps .step")[0]
    assert "blk.1.ffn_down.linear" in worst.text
    assert "1500.00 ms" in worst.text
    lost, ideal = (part.rect["width"] for part in worst.find_elements(By.CSS_SELECTOR, ".extent i"))
    assert ideal / lost == pytest.approx(0.25, abs=0.02)
    worst.click()
    WebDriverWait(browser, 10).until(lambda _: "75.0% of the pass" in find("#detail")[0].text)
    assert "25.0% of its ceiling" in find("#detail")[0].text
