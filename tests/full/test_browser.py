"""The drawing page in headless Chromium, against Python's outputs."""

import contextlib
import io
import os
import runpy
import shutil
import time
import warnings

import jax
import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

import fluxlike as fl
from fluxlike.interop.onnx import export_onnx
from fluxlike.models import gpt2
from tests.full.chromium import PHONE, launched, serving
from tests.helpers import ROOT, assert_close, randn

EXAMPLE = ROOT / "examples" / "browser"
SOFTWARE_GPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
NO_WEBGPU = "delete Navigator.prototype.gpu"
COUNT_GPU_WORK = """window.dispatches = 0;
if (window.GPUComputePassEncoder) {
    const pass = GPUComputePassEncoder.prototype, dispatch = pass.dispatchWorkgroups;
    pass.dispatchWorkgroups = function (...sizes) { dispatches++; dispatch.apply(this, sizes); };
}"""
# The page's time limits run out only when a test calls `elapse`, however slow the machine is.
CLOCK = """{
    const set = setTimeout, clear = clearTimeout;
    window.limits = new Set();
    window.setTimeout = (action, left, ...args) => {
        if (!(left >= 1000)) return set(action, left, ...args);
        const limit = {left, action: () => action(...args)};
        limits.add(limit);
        return limit;
    };
    window.clearTimeout = timer => limits.delete(timer) || clear(timer);
    window.elapse = seconds => [...limits].forEach(limit => {
        limit.left -= 1000 * seconds;
        if (limit.left <= 0 && limits.delete(limit)) limit.action();
    });
}"""
STALL = "() => { window.stalled = true; return new Promise(() => {}); }"
TRICKLE_MODEL = """{
    const get = fetch;
    window.fetch = async (url, options) => {
        const response = await get(url, options);
        if (!String(url).endsWith(".onnx")) return response;
        const bytes = new Uint8Array(await response.arrayBuffer()), third = bytes.length / 3;
        return new Response(new ReadableStream({start(stream) {
            window.send = part => {
                stream.enqueue(bytes.slice(part * third, part < 2 ? (part + 1) * third : Infinity));
                if (part === 2) stream.close();
            };
        }}));
    };
}"""
WASM = "onnxruntime/ort-wasm-simd-threaded.asyncify.wasm"
RUNTIME = ["onnxruntime/ort.webgpu.min.mjs", WASM.removesuffix("wasm") + "mjs", WASM]
FILES = ["app.js", "classifier.js", "pixels.js", "digits.onnx", *RUNTIME]
NO_START = "The ONNX runtime could not start the model."
PATIENCE = 60_000  # milliseconds


def arc(x, y, width, height, start, end):
    """Points on an ellipse. Angles are in degrees, clockwise from the right."""
    angles = np.radians(np.linspace(start, end, 9))
    return list(zip(x + width * np.cos(angles), y + height * np.sin(angles), strict=True))


# Pen paths in a unit square, written for these tests; the preprocessing was not tuned on them.
DIGITS = {
    0: [arc(0.5, 0.5, 0.3, 0.5, -90, -450)],
    1: [[(0.52, 0), (0.48, 1)]],
    2: [[*arc(0.5, 0.25, 0.28, 0.25, -170, 30), (0.2, 1), (0.85, 1)]],
    3: [arc(0.47, 0.24, 0.27, 0.24, -160, 90) + arc(0.47, 0.74, 0.32, 0.26, -90, 160)],
    4: [[(0.45, 0), (0.15, 0.65), (0.85, 0.65)], [(0.67, 0.3), (0.63, 1)]],
    5: [[(0.8, 0), (0.28, 0), *arc(0.46, 0.69, 0.33, 0.31, -130, 150)]],
    6: [[(0.65, 0), (0.35, 0.25), *arc(0.5, 0.74, 0.29, 0.26, 190, -170)]],
    7: [[(0.15, 0), (0.82, 0), (0.42, 1)]],
    8: [arc(0.5, 0.23, 0.24, 0.23, 90, 450), arc(0.5, 0.73, 0.29, 0.27, -90, 270)],
    9: [[*arc(0.5, 0.26, 0.28, 0.26, 0, -360), (0.76, 0.7), (0.6, 0.97), (0.28, 0.97)]],
}


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE / "build.py"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def model(example, folder):
    if (fetched := EXAMPLE / "build" / "onnxruntime").exists():
        shutil.copytree(fetched, folder / fetched.name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "there is no GPU")
        return example["build"](folder, progress=False) | fl.cpu


@pytest.fixture(scope="module")
def address(example, folder, model):
    with serving(example["server"](folder, 0)) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with launched(*SOFTWARE_GPU) as browser:
        yield browser


@contextlib.contextmanager
def watched(browser, address):
    """A small phone's blank page, which must throw nothing and ask no other server for anything."""
    page, errors, requests = browser.new_page(**PHONE), [], []
    page.set_default_timeout(PATIENCE)
    page.add_init_script(CLOCK)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert not errors
    assert [url for url in requests if not url.startswith((address, "blob:", "file:"))] == []


@pytest.fixture
def page(browser, address):
    with watched(browser, address) as page:
        yield page


@pytest.fixture(scope="module")
def loaded(browser, address):
    with watched(browser, address) as page:
        visit(page, address)
        yield page


@pytest.fixture
def ready(loaded):
    """A cleared page on WebAssembly. Tests share it, since the runtime takes seconds to start."""
    loaded.click("#clear")
    yield loaded
    loaded.set_viewport_size(PHONE["viewport"])
    loaded.emulate_media(forced_colors="none", color_scheme="light")


def visit(page, address, script=NO_WEBGPU):
    """Open the page, wait until it is ready or has failed, and give its status line."""
    begin(page, address, script)
    return settled(page)


def begin(page, address, script=NO_WEBGPU):
    page.add_init_script(script)
    page.goto(address, wait_until="commit")


@contextlib.contextmanager
def damaged(file, damage):
    """Change a file on the disk for a while. A route would turn the browser's cache off."""
    sound = file.read_bytes()

    def write(content):
        file.write_bytes(content)
        os.utime(file, (1e9, 1e9))  # browsers keep an old file, and the server sees no change

    try:
        file.unlink() if damage is None else write(damage(sound))
        yield
    finally:
        write(sound)


def halved(content):
    return content[: len(content) // 2]


def emptied(content):
    return b""


def flipped(content):
    """One wrong bit, which leaves most files well formed."""
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def elapse(page, seconds):
    """Let time pass, once the page waits for one thing only."""
    page.wait_for_function("limits.size === 1")
    page.evaluate(f"elapse({seconds})")


def assert_offers_a_retry(page, words, cause):
    expect(page.locator("#status")).to_have_text(words, timeout=PATIENCE)
    assert cause in page.inner_text("#cause")
    assert_on_screen(page, "#status", "#cause", "#retry")
    assert page.is_hidden("#pad")


def assert_on_screen(page, *selectors):
    assert page.evaluate("[scrollY, innerWidth]") == [0, page.viewport_size["width"]]
    for selector in selectors:
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)


def retry(page):
    with page.expect_navigation():
        page.tap("#retry")
    return settled(page)


def settled(page):
    page.wait_for_selector("[data-state=ready], [data-state=failed]")
    return page.inner_text("#status")


def draw(page, strokes, size=0.7, corner=(0.15, 0.15), lean=0.0):
    """Draw with the mouse, and give the points as shares of the pad's side."""
    box = page.locator("#pad").bounding_box()
    placed = [
        [(corner[0] + size * (x + lean * (0.5 - y)), corner[1] + size * y) for x, y in stroke]
        for stroke in strokes
    ]
    for stroke in placed:
        for index, (x, y) in enumerate(stroke):
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            if index == 0:
                page.mouse.down()
        page.mouse.up()
    return placed


def answer(page):
    expect(page.locator("#digit")).not_to_have_attribute("aria-busy", "true", timeout=PATIENCE)
    return page.inner_text("#digit")


def shown(page, selector):
    """The grey levels that the screen shows for an element."""
    return imread(io.BytesIO(page.locator(selector).screenshot()))[..., :3].mean(-1)


def has_ink(page):
    return bool((shown(page, "#pad")[4:-4, 4:-4] < 0.5).any())  # inside its outline


def seen(page):
    """The image that the model was last given."""
    answer(page)
    colours = page.evaluate("[...seen.getContext('2d').getImageData(0, 0, 8, 8).data]")
    return np.reshape(colours[3::4], (8, 8, 1)) / 255


def assert_reads(page, strokes):
    np.testing.assert_allclose(seen(page), pixels_of(page, [strokes])[0], atol=0.02)


def pixels_of(page, drawings):
    script = """async drawings => {
        const { toPixels } = await import("./pixels.js");
        return drawings.map(strokes => [...toPixels(strokes)]);
    }"""
    return np.array(page.evaluate(script, drawings), np.float32).reshape(-1, 8, 8, 1)


def assert_gives_pythons_logits(page, model):
    images = runpy.run_path(str(ROOT / "examples" / "digits.py"))["load"]()[1][0][:20]
    script = """async ([files, images]) => {
        const bytes = await Promise.all(files.map(async name => (await fetch(name)).bytes()));
        const { logits } = await (await import("./classifier.js")).loadClassifier(...bytes);
        const results = await Promise.all(images.map(x => logits(new Float32Array(x))));
        return results.map(y => [...y]);
    }"""
    found = page.evaluate(script, [[WASM, "digits.onnx"], images.reshape(-1, 64).tolist()])
    assert_close(model(images), found, 1e-4)


def test_webassembly_gives_pythons_logits(ready, model):
    assert ready.inner_text("#status") == "Running on WebAssembly. This browser offers no WebGPU."
    assert_gives_pythons_logits(ready, model)


def test_webgpu_is_preferred_and_gives_pythons_logits(page, address, model):
    status = visit(page, address, COUNT_GPU_WORK)
    if not page.evaluate("navigator.gpu?.requestAdapter().then(Boolean)"):
        pytest.skip("this Chromium has no WebGPU adapter, even in software")
    assert status == "Running on WebGPU."
    assert_gives_pythons_logits(page, model)
    before = page.evaluate("dispatches")
    draw(page, DIGITS[7])
    assert answer(page) == "7"
    assert page.evaluate("dispatches") > before


def test_drawn_digits_are_read_as_python_reads_them(ready, model):
    for digit, strokes in DIGITS.items():
        pixels = pixels_of(ready, [draw(ready, strokes)])
        assert answer(ready) == str(digit)
        shares = [float(text[:-1]) / 100 for text in ready.locator(".share").all_inner_texts()]
        assert_close(fl.softmax(model(pixels))[0], shares, 0.02)
        ready.click("#clear")
        assert answer(ready) == "\N{EN DASH}"
    assert not has_ink(ready)


def test_size_place_and_lean_do_not_matter(ready, model):
    for size, corner, lean in [(40, 500, 0), (600, 0, 0.3), (200, 100, -0.15)]:
        drawings = [
            [[(corner + size * (x - lean * y), size * y) for x, y in stroke] for stroke in strokes]
            for strokes in DIGITS.values()
        ]
        assert fl.onecold(model(pixels_of(ready, drawings))).tolist() == list(DIGITS)
    dot, dash, nothing = pixels_of(ready, [[[(5, 5)]], [[(0, 5), (90, 5)]], []])
    assert all(0 < image.max() <= 1 for image in (dot, dash))
    assert not nothing.any()


@pytest.mark.parametrize("forced_colors", ["none", "active"])
def test_the_screen_shows_the_drawing(ready, forced_colors):
    ready.emulate_media(forced_colors=forced_colors, color_scheme="dark")
    draw(ready, DIGITS[1])
    answer(ready)
    for selector in ("#pad", "#seen"):
        grey = shown(ready, selector)
        middle = len(grey) // 2
        assert grey[middle, middle] < 0.2
        assert grey[middle, middle // 4] > 0.9


@pytest.mark.parametrize("dot", [[(0.95, 0.95)], [(0.95, 0.95), (0.93, 0.96)]])
def test_a_stray_dot_is_neither_shown_nor_read(ready, dot):
    draw(ready, [dot], 1, (0, 0))
    assert answer(ready) == "\N{EN DASH}"
    assert not has_ink(ready)
    assert_reads(ready, draw(ready, DIGITS[7], 0.5))
    assert answer(ready) == "7"


@pytest.mark.parametrize(
    ("stroke", "on_the_pad"),
    [
        ([(0.2, 0.2), (0.8, 0.2), (0.35, 1.1), (1, 1.1)], [[(0.2, 0.2), (0.8, 0.2), (0.4, 1)]]),
        (
            [(0.3, 0.8), (0.3, -0.2), (0.8, -0.2), (0.5, 0.4)],
            [[(0.3, 0.8), (0.3, 0)], [(0.7, 0), (0.5, 0.4)]],
        ),
        ([(0.5, 0.5), (0.5, -0.2), (0.5, 1.1)], [[(0.5, 0), (0.5, 1)]]),
    ],
    ids=["leaves", "returns", "crosses"],
)
def test_only_what_is_on_the_pad_is_read(ready, stroke, on_the_pad):
    draw(ready, [stroke], 1, (0, 0))
    assert_reads(ready, on_the_pad)


def test_a_release_that_the_pad_misses_ends_the_stroke(ready):
    ready.evaluate("addEventListener('pointerup', e => e.stopPropagation(), {capture: 1, once: 1})")
    strokes = draw(ready, DIGITS[7])
    ready.hover("#pad", position={"x": 20, "y": 100})
    assert_reads(ready, strokes)


def test_a_drawing_goes_on_after_the_screen_turns(ready):
    strokes = draw(ready, DIGITS[4][:1])
    ready.set_viewport_size({"width": 844, "height": 390})
    strokes += draw(ready, DIGITS[4][1:])
    assert_reads(ready, strokes)
    grey = shown(ready, "#pad")
    for stroke in strokes:
        assert all(grey[int(y * len(grey)), int(x * len(grey))] < 0.2 for x, y in stroke)


def test_input_waits_for_the_back_end(page, address):
    held = []
    page.route("**/*.wasm", lambda route: held.append(route))
    page.add_init_script(NO_WEBGPU)
    with page.expect_request("**/*.wasm"):
        page.goto(address)
    draw(page, DIGITS[7])
    assert page.inner_text("#status").startswith("Loading")
    assert page.is_disabled("#clear")
    assert not has_ink(page)
    held[0].continue_()
    assert settled(page).startswith("Running on")
    draw(page, DIGITS[7])
    assert answer(page) == "7"


def test_a_broken_webgpu_falls_back_and_says_so(page, address):
    broken = """Object.defineProperty(navigator, "gpu", {value: {requestAdapter: async () => ({
        features: new Set(), limits: {}, info: {},
        requestDevice: async () => { throw new Error("no device"); },
    })}})"""
    status = visit(page, address, broken)
    assert status == "Running on WebAssembly. WebGPU failed to start."
    draw(page, DIGITS[0])
    assert answer(page) == "0"


@pytest.mark.parametrize(
    "step", ["GPU.prototype.requestAdapter", "GPUAdapter.prototype.requestDevice"]
)
def test_a_stalled_webgpu_falls_back_after_ten_seconds(page, address, step):
    begin(page, address, f"{step} = {STALL}")
    page.wait_for_function("window.stalled || document.body?.dataset.state === 'ready'")
    if "no WebGPU" in page.inner_text("#status"):
        pytest.skip("this Chromium has no WebGPU adapter, even in software")
    page.evaluate("elapse(9)")
    assert page.inner_text("#status").startswith("Loading")
    page.evaluate("elapse(1)")
    assert settled(page) == "Running on WebAssembly. WebGPU took too long."
    page.evaluate("elapse(60)")  # what is left of the attempt must do no harm
    draw(page, DIGITS[7])
    assert answer(page) == "7"
    assert_on_screen(page, "#digit", "#pad", "#clear")


@pytest.mark.parametrize("damage", [None, halved, emptied, flipped])
def test_each_bad_file_is_named_and_a_retry_takes_the_restored_one(page, address, folder, damage):
    with contextlib.ExitStack() as cleanup:
        repairs = {file: cleanup.enter_context(contextlib.ExitStack()) for file in FILES}
        for file, repair in repairs.items():
            repair.enter_context(damaged(folder / file, damage))
        visit(page, address)
        for file, repair in repairs.items():
            cause = "damaged" if damage else "404"
            assert_offers_a_retry(page, f"{file} could not be loaded.", cause)
            repair.close()
            retry(page)
    assert page.is_hidden("#retry")
    draw(page, DIGITS[7])
    assert answer(page) == "7"


def test_a_truncated_page_says_so(page, address, folder):
    with damaged(folder / "index.html", lambda content: content[:-100]):
        page.goto(address)
    assert_offers_a_retry(page, "This page needs JavaScript, and the whole of index.html.", "")


def test_building_again_replaces_a_damaged_runtime(example, folder, model, tmp_path, monkeypatch):
    runtime = shutil.copytree(folder / "onnxruntime", tmp_path / "onnxruntime")
    monkeypatch.setenv("PATH", "")
    example["fetch_runtime"](runtime)
    with damaged(tmp_path / WASM, halved), pytest.raises(SystemExit, match="npm is needed"):
        example["fetch_runtime"](runtime)


@pytest.mark.parametrize("file", ["pixels.js", "digits.onnx", *RUNTIME])
def test_a_stalled_load_is_told_in_words(page, address, file):
    held = []
    page.route(f"**/{file}", lambda route: held.append(route))
    with page.expect_request(f"**/{file}"):
        begin(page, address)
    elapse(page, 20)
    assert_offers_a_retry(page, f"{file} could not be loaded.", "stalled for 20 seconds")
    held[0].abort()


def test_a_slow_download_is_not_a_stall(page, address):
    begin(page, address, f"{NO_WEBGPU}; {TRICKLE_MODEL}")
    page.wait_for_function("!!window.send")
    for part in range(3):
        elapse(page, 19)
        page.evaluate(f"send({part})")
    assert settled(page).startswith("Running on")


def test_a_download_that_stops_midway_is_a_stall(page, address):
    begin(page, address, TRICKLE_MODEL)
    page.wait_for_function("!!window.send")
    page.evaluate("send(0)")
    elapse(page, 20)
    assert_offers_a_retry(page, "digits.onnx could not be loaded.", "stalled")


def test_a_runtime_that_never_starts_is_told_in_words(page, address):
    compilers = "WebAssembly.instantiate = WebAssembly.instantiateStreaming"
    begin(page, address, f"{NO_WEBGPU}; {compilers} = {STALL}")
    page.wait_for_function("window.stalled")
    elapse(page, 20)
    assert_offers_a_retry(page, NO_START, "stalled")


def test_a_run_that_stalls_is_told_in_words(page, address):
    visit(page, address)
    page.evaluate(f"""async () => {{
        const ort = await import("./onnxruntime/ort.webgpu.min.mjs");
        ort.InferenceSession.prototype.run = {STALL};
    }}""")
    draw(page, DIGITS[1])
    elapse(page, 20)
    assert_offers_a_retry(page, "The model stopped working.", "stalled")


def test_opening_the_file_directly_says_to_serve_it(page, folder):
    visit(page, (folder / "index.html").as_uri())
    assert "--serve" in page.inner_text("#cause")
    assert page.is_hidden("#retry")


def test_a_quick_tap_on_clear_after_a_stroke_is_not_lost(ready):
    pad, clear = (ready.locator(name).bounding_box() for name in ("#pad", "#clear"))
    driver, start = ready.context.new_cdp_session(ready), time.time()

    def touch(kind, milliseconds, *points):
        """Events carry their own times, so the stroke is fast even on a slow machine."""
        event = {"type": kind, "touchPoints": points, "timestamp": start + milliseconds / 1000}
        driver.send("Input.dispatchTouchEvent", event)

    for step in range(7):
        point = {"x": pad["x"] + 30 + 35 * step, "y": pad["y"] + 100}
        touch("touchMove" if step else "touchStart", 10 * step, point)
    touch("touchEnd", 65)
    assert ready.get_attribute("#ink", "d")
    touch("touchStart", 100, {"x": clear["x"] + 20, "y": clear["y"] + 20})
    touch("touchEnd", 130)
    expect(ready.locator("#ink")).to_have_attribute("d", "", timeout=PATIENCE)
    assert answer(ready) == "\N{EN DASH}"


@pytest.mark.parametrize(
    "size", [(568, 320), (320, 460), (320, 568), (480, 500), (390, 844), (844, 390), (1280, 720)]
)
def test_the_page_fits_the_screen(ready, size):
    ready.set_viewport_size({"width": size[0], "height": size[1]})
    assert_on_screen(ready, "#pad", "#status", "#digit", "#seen", "#clear", "#chances")
    box = ready.locator("#pad").bounding_box()
    assert box["width"] == pytest.approx(box["height"], abs=1)
    assert box["width"] >= 200
    draw(ready, DIGITS[7])
    assert answer(ready) == "7"
    assert ready.locator("#pad").bounding_box() == box


def test_a_keyboard_and_a_screen_reader_find_the_parts(ready):
    draw(ready, DIGITS[7])
    expect(ready.get_by_role("img", name="Drawing area")).to_be_visible()
    expect(ready.get_by_role("status", name="digit")).to_have_text("7", timeout=PATIENCE)
    expect(ready.get_by_role("list", name="Probability").get_by_role("listitem")).to_have_count(10)
    ready.click("h1")
    ready.keyboard.press("Tab")
    ready.keyboard.press("Enter")
    assert not has_ink(ready)


def test_other_kinds_of_model_run_on_the_web(ready, folder):
    tokens = np.array([[1, 0, 4, 2], [3, 3, 0, 1], [2, 4, 4, 0]], np.int32)
    text = fl.Chain(fl.Embedding(5, 4), fl.Bidirectional(fl.LSTM(4, 3), fl.GRU(4, 3)))
    images = fl.Chain(
        fl.ConvTranspose((3, 3), 2, 4, fl.gelu_erf, stride=2),
        fl.GroupNorm(4, 2),
        fl.Upsample("bilinear", scale=2),
        fl.MaxPool((3, 3), stride=2, pad=1),
        fl.MeanPool((3, 3), stride=2),
    )
    transformer = gpt2(vocab=5, context=4, dim=8, depth=1, heads=2)
    script = """async ([file, type, values, shape]) => {
        const ort = await import("./onnxruntime/ort.webgpu.min.mjs");
        const session = await ort.InferenceSession.create(file, {executionProviders: ["wasm"]});
        const { output } = await session.run({input: new ort.Tensor(type, values, shape)});
        return [...await output.getData()];
    }"""
    for i, (model, x) in enumerate(
        [(text, tokens), (transformer, tokens), (images, randn(3, 3, 3, 2))]
    ):
        export_onnx(folder / f"{i}.onnx", model, x[:1])
        found = ready.evaluate(script, [f"{i}.onnx", x.dtype.name, x.ravel().tolist(), x.shape])
        assert_close(jax.jit(lambda m, x: m(x).ravel())(model, x), found, 1e-4)
