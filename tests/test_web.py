"""The web page in headless Chromium, against a real server whose model reports a known grasp."""

import base64
import io
import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fake_predictor import FakePredictor
from grasps import TEMPLATES, grasp
from handhold import Predictor
from khronos import document
from serving import encode, needs, noise, server_thread

playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
expect = playwright.expect
expect.set_options(timeout=60_000)
pytestmark = needs("chromium")

PHOTO = encode(noise(400, 300))


class GraspPredictor(FakePredictor):
    def __init__(self):
        super().__init__()
        self.objects = TEMPLATES
        self.options = []

    def _answer(self, job):
        self.options.append(job.options)
        plain = super()._answer(replace(job, options=replace(job.options, object="none")))
        name = job.options.object if job.options.object in TEMPLATES else "006_mustard_bottle"
        found = grasp(wrist=(0, 0.09, 0.6), name=name, side=plain.hand.side, camera=plain.camera)
        return replace(found, object=None, contact=None) if job.options.object == "none" else found


@pytest.fixture(scope="module")
def browser():
    flags = ["--enable-unsafe-swiftshader", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def model(request):
    return getattr(request, "param", GraspPredictor)()


@pytest.fixture
def page(browser, model, request):
    """The open page. Afterwards, no script has failed and nothing was fetched from another origin."""
    with server_thread(model, **getattr(request, "param", {})) as client, browser.new_context() as context:
        client.wait_until_ready()
        origin = f"http://127.0.0.1:{client.port}"
        context.grant_permissions(["clipboard-read", "clipboard-write", "camera"])
        page = context.new_page()
        page.set_default_timeout(60_000)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: origin in sent.url or faults.append(sent.url))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.goto(origin)
        yield page
        assert faults == []


def choose(page, name="hand.png", content=PHOTO):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a photograph").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})


def show_photo(page, name="hand.png"):
    choose(page, name)
    expect(page.locator("#figures")).to_contain_text("mustard bottle")


def pixels(page, selector):
    return np.asarray(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB")).astype(int)


def drag(page, selector, start, end):
    box = page.locator(selector).bounding_box()
    page.mouse.move(box["x"] + start[0] * box["width"], box["y"] + start[1] * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + end[0] * box["width"], box["y"] + end[1] * box["height"], steps=2)
    page.mouse.up()


def test_a_photograph_gives_an_overlay_figures_and_a_3d_view_that_turns(page):
    show_photo(page)
    expect(page.locator("#figures")).to_contain_text("cm²")
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 400)
    before = pixels(page, "#viewer")
    red, green, blue = before.transpose(2, 0, 1)
    assert (blue > red + 60).sum() > 2000 and (red > 2 * green + 20).sum() > 20
    drag(page, "#viewer", (0.5, 0.5), (0.75, 0.5))
    assert np.abs(pixels(page, "#viewer") - before).mean() > 2


def test_options_and_a_dragged_box_reach_the_server(page, model):
    show_photo(page)
    page.get_by_role("combobox", name="Object").select_option(label="mug")
    page.get_by_role("combobox", name="Hand").select_option("left")
    expect(page.locator("#figures")).to_contain_text("left")
    drag(page, "#frame", (0.75, 0.9), (0.25, 0.1))
    expect(page.locator("#curl")).to_contain_text("box=")
    assert (model.options[-1].object, model.options[-1].hand) == ("025_mug", "left")
    assert model.options[-1].box == pytest.approx((100, 30, 300, 270), abs=2)
    page.get_by_role("button", name="Clear the box").click()
    expect(page.locator("#curl")).not_to_contain_text("box=")


@needs("curl")
def test_downloads_and_the_copied_curl_line_agree(page, tmp_path):
    name = "it's <b>$HOME & me.png"
    show_photo(page, name)
    page.get_by_role("combobox", name="Hand").select_option("left")
    expect(page.locator("#curl")).to_contain_text("hand=left")
    saved = {}
    for kind in ("JSON", "GLB"):
        with page.expect_download() as download:
            page.get_by_role("button", name=f"Download {kind}").click()
        saved[kind] = Path(download.value.path()).read_bytes()
    page.get_by_role("button", name="Copy the curl line").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    (tmp_path / name).write_bytes(PHOTO)
    line = page.evaluate("navigator.clipboard.readText()")
    environment = os.environ | {"no_proxy": "*"}
    assert subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True).stdout == saved["JSON"]
    assert document(saved["GLB"])["extras"]["hand"]["joints"] == json.loads(saved["JSON"])["hand"]["joints"]


@pytest.mark.parametrize(
    "event", ["DragEvent('drop', {dataTransfer: data})", "ClipboardEvent('paste', {clipboardData: data})"]
)
def test_dropping_and_pasting(page, event):
    script = f"""(text) => {{
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], "given.png"));
        document.dispatchEvent(new {event});
    }}"""
    page.evaluate(script, base64.b64encode(PHOTO).decode())
    expect(page.locator("#curl")).to_contain_text("@given.png")


def test_errors_are_plain_words_and_clear_the_old_result(page):
    show_photo(page)
    page.get_by_label("Camera, in pixels").fill("<b>wide</b>")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("<b>wide</b>")
    expect(page.locator("#result")).to_be_hidden()
    page.get_by_label("Camera, in pixels").fill("")
    choose(page, "notes.png", b"just words")
    expect(page.get_by_role("alert")).to_contain_text("not an image")
    page.context.set_offline(True)
    choose(page)
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    page.context.set_offline(False)
    show_photo(page)
    expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize("page", [{"api_key": "sésame"}], indirect=True)
def test_a_key_is_asked_for_and_kept_out_of_the_curl_line(page):
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("sésame")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_be_hidden()
    show_photo(page)
    assert "$HANDHOLD_API_KEY" in page.inner_text("#curl") and "same" not in page.inner_text("#curl")


def test_the_webcam_sends_frames_until_a_photograph_replaces_it(page):
    live = page.get_by_role("button", name="Live webcam")
    live.click()
    expect(page.locator("#curl")).to_contain_text("@webcam.jpg")
    expect(page.locator("#picture")).not_to_have_attribute("src", page.get_attribute("#picture", "src"))
    choose(page)
    expect(live).to_have_attribute("aria-pressed", "false")
    expect(page.locator("#curl")).to_contain_text("@hand.png")


def test_it_fits_a_phone_and_offers_its_camera(browser, page):
    with browser.new_page(viewport={"width": 320, "height": 640}, is_mobile=True, has_touch=True) as phone:
        phone.goto(page.url)
        expect(phone.get_by_role("button", name="Take one")).to_be_visible()
        show_photo(phone)
        assert phone.evaluate("document.documentElement.scrollWidth") == 320
        assert phone.locator("#viewer").bounding_box()["width"] > 280


@pytest.mark.parametrize("model", [Predictor], indirect=True)
def test_the_example_with_the_shipped_model(page):
    page.get_by_role("button", name="Try the example").click()
    expect(page.locator("#figures")).to_contain_text("Touching")
