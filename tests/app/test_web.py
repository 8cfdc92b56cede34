"""The web page and /docs in headless Chromium, against a real server whose model reports known grasps."""

import base64
import io
import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from handhold import Predictor
from handhold.images import MAX_BYTES
from handhold.options import Options
from support.fake_predictor import FakePredictor
from support.grasps import TEMPLATES, grasp
from support.khronos import document
from support.serving import encode, needs, noise, server_thread
from support.several_hands import joined

playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
expect = playwright.expect
expect.set_options(timeout=60_000)
pytestmark = [pytest.mark.slow, needs("chromium")]

PHOTO = encode(noise(400, 300))
TWO_HANDS = encode(noise(640, 300))
DESKTOP = {"viewport": {"width": 1100, "height": 800}}
PHONE = {"viewport": {"width": 320, "height": 560}, "is_mobile": True, "has_touch": True}
NO_WEBGL = """{
    const original = HTMLCanvasElement.prototype.getContext;
    HTMLCanvasElement.prototype.getContext = function (kind, ...rest) {
        return kind.startsWith("webgl") ? null : original.call(this, kind, ...rest);
    };
}"""


class GraspPredictor(FakePredictor):
    """Sees a right hand with a bottle. In `TWO_HANDS` it lies to the right of a left hand with a mug."""

    def __init__(self):
        super().__init__()
        self.objects = TEMPLATES
        self.options = []

    def _answer(self, job):
        options = job.options
        self.options.append(options)
        camera = super()._answer(replace(job, options=replace(options, object="none"))).camera
        seen = [("right", "006_mustard_bottle", 0.0)]
        if camera.width == 640:
            seen = [("right", "006_mustard_bottle", 0.15), ("left", "025_mug", -0.15)]
            if options.hand_box and options.hand_box[2] < camera.width / 2:
                seen.reverse()
        side, name, x = seen[0]
        seen[0] = (
            side if options.hand == "auto" else options.hand,
            options.object if options.object in TEMPLATES else name,
            x,
        )
        answer = joined(*(grasp(wrist=(x, 0.09, 0.6), name=name, side=side, camera=camera) for side, name, x in seen))
        return replace(answer, object=replace(answer.object, name=None)) if options.object == "unknown" else answer


@pytest.fixture(scope="module")
def browser():
    flags = ["--enable-unsafe-swiftshader", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module")
def model():
    return GraspPredictor()


@pytest.fixture(scope="module")
def server(model):
    with server_thread(model) as client:
        yield client


@pytest.fixture
def visit(browser, server):
    """Opens a page. Afterwards, no script has failed and nothing was fetched from another origin."""
    faults = []
    with ExitStack() as stack:

        def visit(path="/", device=DESKTOP, model=None, webgl=True, **settings):
            client = stack.enter_context(server_thread(model, **settings)) if model else server
            client.wait_until_ready()
            origin = f"http://127.0.0.1:{client.port}"
            context = stack.enter_context(browser.new_context(**device))
            context.grant_permissions(["clipboard-read", "clipboard-write", "camera"])
            if not webgl:
                context.add_init_script(NO_WEBGL)
            page = context.new_page()
            page.set_default_timeout(60_000)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda sent: origin in sent.url or faults.append(sent.url))
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            page.goto(origin + path)
            return page

        yield visit
    assert faults == []


@pytest.fixture
def page(visit):
    return visit()


@pytest.fixture
def flat_page(visit):
    """For tests that never look at the 3D view, which is slow without a GPU."""
    page = visit(webgl=False)
    expect(page.locator("#viewer-note")).to_contain_text("needs WebGL")
    return page


def button(page, name):
    return page.get_by_role("button", name=name)


def choose(page, name="hand.png", content=PHOTO):
    page.locator("#file").set_input_files({"name": name, "mimeType": "image/png", "buffer": content})


def show_photo(page, name="hand.png", content=PHOTO):
    choose(page, name, content)
    expect(page.locator("#curl")).to_contain_text(name[-7:])


def transfer(page, selector, event, text=None):
    """Paste or drop `PHOTO` on an element, with `text` beside it as a spreadsheet sends."""
    script = """(target, [event, bytes, text]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(bytes), (c) => c.charCodeAt(0))], "given.png"));
        if (text) data.setData("text/plain", text);
        const init = { bubbles: true, clipboardData: data, dataTransfer: data };
        target.dispatchEvent(event === "paste" ? new ClipboardEvent(event, init) : new DragEvent(event, init));
    }"""
    page.locator(selector).evaluate(script, [event, base64.b64encode(PHOTO).decode(), text])


def pixels(page, selector):
    return np.asarray(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB")).astype(int)


def assert_zoomed_then_turned(first, zoomed, turned):
    object_pixels = [(view[..., 2] > view[..., 0] + 60).sum() for view in (first, zoomed)]
    assert object_pixels[1] > 1.2 * object_pixels[0] and np.abs(turned - zoomed).mean() > 2


def path_over(page, selector, start, end, steps):
    """Points of the viewport from `start` to `end`, which are shares of an element."""
    page.locator(selector).scroll_into_view_if_needed()
    box = page.locator(selector).bounding_box()
    return (np.linspace(start, end, steps) * (box["width"], box["height"]) + (box["x"], box["y"])).tolist()


def drag(page, selector, start, end):
    first, last = path_over(page, selector, start, end, 2)
    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(*last, steps=2)
    page.mouse.up()


def swipe(page, selector, *strokes):
    """Move a finger along each (start, end) as a touch screen reports it, and rest so that nothing flings."""
    touch = page.context.new_cdp_session(page)
    for index, places in enumerate(zip(*(path_over(page, selector, *stroke, 5) for stroke in strokes), strict=True)):
        fingers = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(places)]
        touch.send("Input.dispatchTouchEvent", {"type": "touchMove" if index else "touchStart", "touchPoints": fingers})
    page.wait_for_timeout(100)
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def download(page, control):
    with page.expect_download() as started:
        control.click()
    return Path(started.value.path()).read_bytes(), started.value.suggested_filename


def run_copied_line(page, folder):
    expect(page.get_by_role("status")).to_contain_text("Copied")
    line = page.evaluate("navigator.clipboard.readText()")
    assert line == page.inner_text("#curl")
    return subprocess.run(line, shell=True, cwd=folder, env=os.environ | {"no_proxy": "*"}, capture_output=True).stdout


def hold_requests(page):
    """Keep predictions from the server. Each is in the returned list, to be let through or not."""
    held = []
    page.route("**/predict?*", lambda route: held.append(route))
    return held


def wait_until(page, condition):
    for _ in range(3000):
        if condition():
            return
        page.wait_for_timeout(20)
    pytest.fail("the condition never came true")


def test_every_hand_is_shown_and_any_can_be_made_the_main_one(page, model):
    with page.expect_file_chooser() as chooser:
        button(page, "Choose a photograph").click()
    chooser.value.set_files({"name": "two.png", "mimeType": "image/png", "buffer": TWO_HANDS})
    cards = page.get_by_role("article")
    expect(cards).to_contain_text(["right, 90% sure", "left, 90% sure"])
    expect(cards).to_contain_text(["mustard bottle, 80% sure", "mug, 80% sure"])
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 640)
    page.locator("#viewer").hover()
    page.mouse.wheel(0, 100)
    page.wait_for_function("() => scrollY > 0")
    views = [pixels(page, "#viewer")]
    for half in np.array_split(views[0], 2, axis=1):
        red, green, blue = half.transpose(2, 0, 1)
        assert (blue > red + 60).sum() > 300 and (red > 2 * green + 20).sum() > 3
    page.locator("#viewer").click()
    page.mouse.wheel(0, -400)
    views.append(pixels(page, "#viewer"))
    drag(page, "#viewer", (0.5, 0.5), (0.75, 0.5))
    assert_zoomed_then_turned(*views, pixels(page, "#viewer"))

    page.get_by_label("Object in the main hand").select_option(label="banana")
    expect(cards).to_contain_text(["banana, as you said", "mug, 80% sure"])
    button(page, "Make hand 2 the main one").click()
    expect(cards).to_contain_text(["left, in your box", "mustard bottle"])
    assert model.options[-1] == Options(hand_box=model.options[-1].hand_box)
    page.locator("#markers").get_by_text("2").click()
    expect(cards).to_contain_text(["right, in your box", "mug"])


def test_corrections_reach_the_server_and_end_with_their_photograph(flat_page, model):
    page = flat_page
    page.get_by_label("Most hands").select_option("2")
    show_photo(page)
    page.get_by_label("Object in the main hand").select_option(label="mug")
    page.get_by_role("combobox", name="Main hand", exact=True).select_option("left")
    page.get_by_label("Camera, in pixels").fill("500,500,200,150")
    drag(page, "#frame", (0.75, 0.9), (0.25, 0.1))
    expect(page.locator("#curl")).to_contain_text("hand_box=")
    box = model.options[-1].hand_box
    assert box == pytest.approx((100, 30, 300, 270), abs=2)
    assert model.options[-1] == Options("025_mug", "left", (500, 500, 200, 150), max_hands=2, hand_box=box)
    figures = page.inner_text("#figures")
    assert "left, as you said" in figures and "%" not in figures and "your lens" in figures
    assert f"about {5 * round(2e3 * grasp(name='025_mug', side='left').contact.area)} cm²" in figures

    show_photo(page, "another.png")
    assert model.options[-1] == Options()
    assert page.evaluate("[...document.forms.options.elements].map((control) => control.value)") == [""] * 4
    expect(page.locator("#box")).to_be_hidden()


@needs("curl")
def test_downloads_and_the_curl_line_follow_what_was_just_typed(flat_page, tmp_path):
    page = flat_page
    file = tmp_path / "it's <b>$HOME & me.png"
    file.write_bytes(PHOTO)
    page.locator("#file").set_input_files(file)
    expect(page.locator("#result")).to_be_visible()
    file.rename(tmp_path / "renamed.png")
    lens = page.get_by_label("Camera, in pixels")

    lens.fill("501,501,200,150")
    held = hold_requests(page)
    with page.expect_download() as started:
        button(page, "Download JSON").click()
        wait_until(page, lambda: len(held) == 2)
        for route in held:
            route.continue_()
    page.unroute("**/predict?*")
    assert json.loads(Path(started.value.path()).read_bytes())["camera"]["intrinsics"][0] == 501
    lens.fill("502,502,200,150")
    assert document(download(page, button(page, "Download GLB"))[0])["extras"]["camera"]["intrinsics"][0] == 502
    lens.fill("503,503,200,150")
    button(page, "Copy the curl line").click()
    (tmp_path / "renamed.png").rename(file)
    answer = run_copied_line(page, tmp_path)
    assert answer == download(page, button(page, "Download JSON"))[0]
    assert json.loads(answer)["camera"]["intrinsics"][0] == 503


@needs("curl")
def test_dropped_pasted_and_example_pictures_get_curl_lines_that_work(flat_page, tmp_path):
    page = flat_page
    transfer(page, "body", "drop")
    expect(page.locator("#curl")).to_contain_text("@given.png")
    transfer(page, "[name=intrinsics]", "paste", text="500\t500\t200\t150")
    assert download(page, button(page, "Download JSON"))[1] == "given.json"

    button(page, "Try the example").click()
    expect(page.locator("#curl")).to_contain_text("example.jpg")
    button(page, "Copy the curl line").click()
    assert run_copied_line(page, tmp_path) == download(page, button(page, "Download JSON"))[0]

    transfer(page, "body", "paste")
    picture, name = download(page, button(page, "Copy the curl line"))
    (tmp_path / name).write_bytes(picture)
    assert picture == PHOTO
    assert run_copied_line(page, tmp_path) == download(page, button(page, "Download JSON"))[0]


def test_a_failure_keeps_the_answer_and_is_told_on_screen_until_it_is_over(visit, tmp_path):
    page = visit(device=PHONE, webgl=False)
    page.clock.install()
    show_photo(page)
    alert, lens, line = page.get_by_role("alert"), page.get_by_label("Camera, in pixels"), page.inner_text("#curl")

    def fails_with(text):
        expect(alert).to_contain_text(text)
        expect(alert).to_be_in_viewport(ratio=1)
        assert page.inner_text("#curl") == line and page.is_visible("#picture")

    lens.fill("<b>wide</b>")
    lens.press("Enter")
    fails_with("<b>wide</b>")
    expect(lens).to_have_value("<b>wide</b>")
    lens.fill("")
    lens.press("Enter")
    expect(alert).to_be_hidden()

    choose(page, "notes.png", b"just words")
    fails_with("not an image")
    with (tmp_path / "film.png").open("wb") as film:
        film.truncate(MAX_BYTES + 1)
    page.locator("#file").set_input_files(film.name)
    fails_with(f"over {MAX_BYTES >> 20} MB")
    button(page, "Dismiss").tap()
    expect(alert).to_be_hidden()

    held = hold_requests(page)
    page.get_by_role("combobox", name="Main hand", exact=True).select_option("left")
    wait_until(page, lambda: len(held) == 2)
    page.clock.fast_forward("01:00")
    fails_with("did not answer within")
    page.unroute_all(behavior="ignoreErrors")
    page.context.set_offline(True)
    button(page, "Try again").tap()
    fails_with("did not answer.")
    page.context.set_offline(False)
    button(page, "Try again").tap()
    expect(page.locator("#curl")).to_contain_text("@hand.png' 'http")
    expect(page.locator("#figures")).to_contain_text("left, as you said")
    expect(alert).to_be_hidden()


def test_a_wrong_key_is_told_and_a_right_one_stays_out_of_the_curl_line(visit):
    page = visit(model=GraspPredictor(), api_key="sésame", webgl=False)
    alert, key = page.get_by_role("alert"), page.get_by_label("API key")
    expect(alert).to_contain_text("needs an API key")
    choose(page)
    key.fill("barley")
    key.press("Enter")
    expect(alert).to_contain_text("refused that API key")
    expect(key).to_be_focused()
    key.fill("sésame")
    key.press("Enter")
    expect(page.locator("#curl")).to_contain_text("$HANDHOLD_API_KEY")
    expect(alert).to_be_hidden()
    assert "same" not in page.inner_text("#curl")


def test_a_thing_without_a_name_is_called_an_estimate(flat_page):
    show_photo(flat_page)
    flat_page.get_by_label("Object in the main hand").select_option(label="Estimate its shape")
    size = " × ".join(str(round(100 * metres)) for metres in TEMPLATES["006_mustard_bottle"].size)
    expect(flat_page.locator("#figures")).to_contain_text(f"an estimate, about {size} cm")
    assert "no name, 80% sure" in flat_page.inner_text("#figures")
    flat_page.get_by_label("Object in the main hand").select_option(label="Only one that it knows")
    expect(flat_page.locator("#figures")).to_contain_text("mustard bottle, 80% sure")


def test_the_webcam_is_tracked_and_stops_on_the_frame_on_screen_or_gives_way_to_a_photograph(visit):
    page, sockets, posts = visit(model=GraspPredictor(), api_key="sésame?>", webgl=False), [], []
    page.on("websocket", lambda socket: sockets.append(socket))
    page.on("request", lambda sent: sent.method == "POST" and posts.append(sent))
    button(page, "Live webcam").click()
    page.get_by_label("API key").fill("sésame?>")
    page.get_by_label("API key").press("Enter")
    expect(page.locator("#curl")).to_contain_text("@webcam-")
    expect(page.locator("#curl")).not_to_have_text(page.inner_text("#curl"))
    red, _, blue = pixels(page, "#picture").transpose(2, 0, 1)
    assert (blue > red + 60).sum() > 300  # the objects, over the fake camera's green
    page.get_by_label("Object in the main hand").select_option(label="banana")
    expect(page.locator("#figures")).to_contain_text("banana, as you said")
    assert [socket.url.partition("/track")[2] for socket in sockets] == ["?", "?object=011_banana"] and not posts

    button(page, "Stop webcam").click()
    shown = page.inner_text("#curl")
    _, name = download(page, button(page, "Download GLB"))
    assert page.inner_text("#curl") == shown and Path(name).stem in shown
    assert "events" not in json.loads(download(page, button(page, "Download JSON"))[0])
    wait_until(page, lambda: all(socket.is_closed() for socket in sockets))

    button(page, "Live webcam").click()
    show_photo(page)
    expect(button(page, "Live webcam")).to_be_visible()


def test_the_box_and_the_3d_view_work_by_keyboard(page, model):
    show_photo(page)
    button(page, "Live webcam").focus()
    for key in ("Tab", "ArrowLeft", "ArrowLeft", "Shift+ArrowDown", "Shift+ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#curl")).to_contain_text("hand_box=")
    expect(page.locator("#box-keys")).to_be_visible()
    assert model.options[-1].hand_box == pytest.approx((120, 105, 240, 210), abs=1)
    page.keyboard.press("Delete")
    expect(page.locator("#curl")).not_to_contain_text("hand_box=")

    page.keyboard.press("Tab")
    expect(page.locator("#viewer")).to_be_focused()
    views = [pixels(page, "#viewer")]
    for key in ("+", "ArrowLeft"):
        page.keyboard.press(key)
        views.append(pixels(page, "#viewer"))
    assert_zoomed_then_turned(*views)


def test_on_a_phone_a_swipe_scrolls_and_a_box_needs_its_button(visit, model):
    page = visit(device=PHONE)
    expect(button(page, "Take one")).to_be_visible()
    show_photo(page, content=TWO_HANDS)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("#viewer").bounding_box()["width"] > 280
    for selector in ("#frame", "#viewer"):
        page.locator(selector).scroll_into_view_if_needed()
        scrolled = page.evaluate("scrollY")
        swipe(page, selector, ((0.45, 0.95), (0.5, 0.05)))
        page.wait_for_function("(scrolled) => scrollY > scrolled + 50", arg=scrolled)
    assert page.is_hidden("#box") and model.options[-1] == Options()

    views = [pixels(page, "#viewer")]
    for strokes in [((0.4, 0.5), (0.35, 0.5)), ((0.6, 0.5), (0.68, 0.5))], [((0.3, 0.5), (0.6, 0.5))]:
        swipe(page, "#viewer", *strokes)
        views.append(pixels(page, "#viewer"))
    assert_zoomed_then_turned(*views)
    button(page, "Draw a box").tap()
    swipe(page, "#frame", ((0.125, 0.9), (0.375, 0.1)))
    expect(page.get_by_role("article").first).to_contain_text("left, in your box")
    assert model.options[-1].hand_box == pytest.approx((80, 30, 240, 270), abs=4)
    button(page, "Clear the box").tap()
    expect(page.locator("#curl")).not_to_contain_text("hand_box=")


def test_the_example_with_the_shipped_model(visit):
    page = visit(model=Predictor())
    button(page, "Try the example").click()
    expect(page.locator("#figures")).to_contain_text("Touching")


def test_docs_need_no_other_host_send_no_example_and_download_a_whole_glb(visit, server, model):
    page = visit("/docs")
    operation = page.locator("#operations-default-predict")
    operation.get_by_text("/predict").first.click()
    button(operation, "Try it out").click()
    operation.locator("[data-param-name=format] select").select_option("glb")
    operation.locator("input[type=file]").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": PHOTO})
    button(operation, "Execute").click()
    glb, _ = download(page, operation.get_by_role("link", name="Download file"))
    assert model.options[-1] == Options()
    assert glb == server.post("/predict?format=glb", content=PHOTO).content
