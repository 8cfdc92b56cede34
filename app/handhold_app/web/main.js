// Joins the page's controls to the server and the viewer.
import { Api, Refusal } from "./api.js";
import { BoxPicker } from "./box.js";
import { figures, objectLabel } from "./figures.js";
import { Viewer } from "./viewer.js";
import { Webcam } from "./webcam.js";

const $ = (id) => document.getElementById(id);
const api = new Api();
const picker = new BoxPicker($("frame"), $("box"), refresh);
const viewer = startViewer();
let file = null; // the photograph, or the latest webcam frame
let shown = null; // the file, options and JSON text of the result on screen
let pending = new AbortController();
let webcam = null;

function startViewer() {
  try {
    return new Viewer($("viewer"));
  } catch {
    $("viewer-note").textContent = "The 3D view needs WebGL, which is turned off in this browser.";
    return null;
  }
}

/** Wrap a handler so that its failure is shown in words. */
const reporting =
  (action) =>
  async (...args) => {
    try {
      await action(...args);
    } catch (error) {
      showError(error);
    }
  };

function showError(error) {
  $("error").hidden = !error;
  $("error").textContent = error?.message ?? "";
  if (error?.status === 401) $("key-form").hidden = false;
}

function readOptions() {
  const box = picker.option($("picture").naturalWidth, $("picture").naturalHeight);
  $("clear-box").hidden = !box;
  const all = [...new FormData($("options")), ["box", box]];
  return Object.fromEntries(all.filter(([, value]) => value.trim()));
}

/** Predict `file` and show the result, unless a newer request has replaced this one by then. */
async function predict() {
  pending.abort();
  const { signal } = (pending = new AbortController());
  const request = { file, options: readOptions() };
  const started = performance.now();
  if (!webcam) $("status").textContent = "Working…";
  try {
    const ask = (format) => api.predict(request.file, request.options, format, signal);
    const [text, overlay] = await Promise.all([
      ask("json").then((response) => response.text()),
      ask("png").then((response) => response.blob()),
    ]);
    signal.throwIfAborted();
    showError(null);
    showResult({ ...request, text }, overlay);
    $("status").textContent = `${Math.round(performance.now() - started)} ms`;
  } catch (error) {
    if (signal.aborted) return;
    showResult(null);
    $("status").textContent = "";
    throw error;
  }
}

function showResult(result, overlay) {
  const prediction = result && JSON.parse(result.text);
  shown = result;
  $("result").hidden = !result;
  $("viewer-note").hidden = Boolean(viewer && (prediction?.hand || prediction?.object));
  viewer?.show(prediction, Boolean(webcam));
  if (!result) return;
  URL.revokeObjectURL($("picture").src);
  $("picture").src = URL.createObjectURL(overlay);
  $("frame").style.setProperty("--aspect", prediction.camera.width / prediction.camera.height);
  showPicture(true);
  const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  $("figures").replaceChildren(
    ...figures(prediction).map(([name, value]) => {
      const pair = element("div");
      pair.append(element("dt", name), element("dd", value));
      return pair;
    }),
  );
  $("curl").textContent = api.curl(result.file, result.options);
}

function showPicture(on) {
  $("frame").hidden = !on;
  $("invitation").hidden = on;
}

function refresh() {
  if (file && !webcam) predict().catch(showError);
}

function open(chosen) {
  if (!chosen) return;
  stopLive();
  picker.clear();
  showPicture(false);
  showResult(null);
  file = chosen;
  refresh();
}

async function runLive() {
  const mine = (webcam = new Webcam());
  $("live").setAttribute("aria-pressed", true);
  picker.clear();
  try {
    await mine.start();
    while (webcam === mine) {
      const frame = await mine.frame();
      if (webcam !== mine) break;
      file = frame;
      await predict().catch(async (error) => {
        if (![422, 429, 503, 504].includes(error.status)) throw error;
        showError(error);
        await new Promise((resolve) => setTimeout(resolve, 1000));
      });
      await new Promise(requestAnimationFrame); // A hidden tab sends nothing.
    }
  } finally {
    mine.stop();
    if (webcam === mine) stopLive();
  }
}

function stopLive() {
  webcam?.stop();
  webcam = null;
  $("live").setAttribute("aria-pressed", false);
}

function download(blob, name, suffix) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob) });
  link.download = name.replace(/\.[^.]*$/, "") + suffix;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function listObjects() {
  const names = await api.objects();
  const select = $("options").elements.object;
  select.length = 2;
  select.append(...names.map((name) => new Option(objectLabel(name), name)));
}

for (const [button, input] of [[$("choose"), $("file")], [$("capture"), $("camera-file")]]) {
  button.onclick = () => input.click();
  input.onchange = () => {
    open(input.files[0]);
    input.value = "";
  };
}
$("example").onclick = reporting(async () => {
  const response = await fetch("static/example.jpg").catch(() => null);
  if (!response?.ok) throw new Refusal("The example did not load. Check that the server is still running.", 0);
  open(new File([await response.blob()], "example.jpg"));
});
$("live").onclick = reporting(() => (webcam ? stopLive() : runLive()));
document.addEventListener("paste", (event) => open(event.clipboardData.files[0]));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dropping");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  if (event.dataTransfer.files.length) open(event.dataTransfer.files[0]);
  else showError(new Error("That is not a file. Save the image first, or copy and paste it."));
});

$("options").onchange = refresh;
$("options").onsubmit = (event) => event.preventDefault();
$("clear-box").onclick = () => {
  picker.clear();
  refresh();
};
$("see-through").onchange = (event) => viewer && (viewer.seeThrough = event.target.checked);
$("key-form").onsubmit = reporting(async (event) => {
  event.preventDefault();
  api.key = $("key").value.trim();
  await listObjects();
  $("key-form").hidden = true;
  showError(null);
  refresh();
});

$("download-json").onclick = () => download(new Blob([shown.text], { type: "application/json" }), shown.file.name, ".json");
$("download-glb").onclick = reporting(async () => {
  const { file, options } = shown;
  download(await (await api.predict(file, options, "glb")).blob(), file.name, ".glb");
});
$("copy").onclick = async () => {
  getSelection().selectAllChildren($("curl"));
  try {
    await navigator.clipboard.writeText($("curl").textContent);
    $("status").textContent = "Copied";
  } catch {
    $("status").textContent = "Selected: copy it with your browser"; // The clipboard needs localhost or HTTPS.
  }
};

listObjects().catch(showError);
