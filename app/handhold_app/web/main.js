// Turns what the user does into changes of the state.
import { Api } from "./api.js";
import { around, BoxPicker, toOption } from "./box.js";
import { interactions } from "./figures.js";
import { $, render } from "./page.js";
import { Photo } from "./photo.js";
import { Store } from "./store.js";
import { Viewer } from "./viewer.js";

const DOWNLOAD_LIFETIME = 60_000; // milliseconds for which the browser may still read a download

const api = new Api();
const viewer = startViewer();
const picker = new BoxPicker($("frame"), $("box"), $("draw-box"), (corners) => {
  store.edit({ hand_box: corners ? toOption(corners, store.state.answer.prediction.camera) : "" });
});
const store = new Store(api, (state, before) => render(state, before, { picker, viewer }));

function startViewer() {
  try {
    return new Viewer($("viewer"));
  } catch {
    $("viewer-note").textContent = "The 3D view needs WebGL, which is turned off in this browser.";
    $("viewer").hidden = true;
    return null;
  }
}

// Pictures

for (const [button, input, toPhoto] of [
  [$("choose"), $("file"), Photo.file],
  [$("capture"), $("camera-file"), (file) => Photo.unsaved(file, "camera")],
]) {
  button.onclick = () => input.click();
  input.onchange = () => {
    if (input.files.length) store.open(toPhoto(input.files[0]));
    input.value = "";
  };
}
$("example").onclick = () => store.open(Photo.example());
$("live").onclick = () => (store.state.webcam ? store.stopWebcam() : store.runWebcam());

/** Text is a field's, even if a picture of it comes along, as it does with a spreadsheet's cells. */
const isForField = (event, data) => event.target instanceof HTMLInputElement && data.types.includes("text/plain");

document.addEventListener("paste", (event) => {
  const [file] = event.clipboardData.files;
  if (file && !isForField(event, event.clipboardData)) store.open(Photo.unsaved(file, "pasted"));
});
document.addEventListener("dragover", (event) => {
  if (isForField(event, event.dataTransfer)) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (isForField(event, event.dataTransfer)) return;
  event.preventDefault();
  const [file] = event.dataTransfer.files;
  if (file) store.open(Photo.file(file));
  else store.fail(new Error("That is not a file. Save the image first, or copy and paste it."));
});

// Options

const readOptions = () => store.edit(Object.fromEntries(new FormData($("options"))));

$("options").onchange = readOptions;
$("options").onsubmit = (event) => event.preventDefault();
$("clear-box").onclick = () => store.edit({ hand_box: "" });
$("markers").onclick = $("figures").onclick = (event) => {
  const index = Number(event.target.closest("button")?.closest("[data-hand]").dataset.hand);
  const { prediction } = store.state.answer;
  const { camera } = prediction;
  if (index) store.pickHand(toOption(around(interactions(prediction)[index].hand, camera), camera));
};
$("see-through").onchange = (event) => viewer && (viewer.seeThrough = event.target.checked);

// Failures

$("retry").onclick = () => store.state.failure.retry();
$("dismiss").onclick = () => store.dismiss();
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  store.useKey($("key").value.trim());
};

// Taking the answer away

function onExport(id, action) {
  $(id).onclick = () => {
    readOptions(); // Some browsers leave the focus in a field when a button is pressed, and report no change.
    store.withAnswer(action);
  };
}

function save(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_LIFETIME);
}

const named = (photo, suffix) => photo.name.replace(/\.[^.]*$/, "") + suffix;

onExport("download-json", ({ request, json }) => save(json, named(request.photo, ".json")));
onExport("download-glb", async ({ request }) => save(await api.predict(request, "glb"), named(request.photo, ".glb")));
onExport("copy", async ({ request: { photo }, curl }) => {
  let notice = "Copied";
  try {
    await navigator.clipboard.writeText(curl);
  } catch {
    getSelection().selectAllChildren($("curl")); // The clipboard needs localhost or HTTPS.
    notice = "Selected: copy it with your browser";
  }
  if (!photo.unsaved) return notice;
  save(await photo.bytes(), photo.name);
  return `${notice}. The picture is saved as ${photo.name}`;
});

store.start();
