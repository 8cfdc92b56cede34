// Draws the store's state on the page.
import { fromOption } from "./box.js";
import { figures, interactions, objectLabel, title } from "./figures.js";
import { isStale, showsSource } from "./store.js";

export const $ = (id) => document.getElementById(id);

const MIDDLE_KNUCKLE = 9; // its index among the joints
const NO_RETRY = [401, 413, 415, 422]; // statuses that the same request would get again

const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

/** Draw what differs between `state` and the state `before`. `viewer` is null without WebGL. */
export function render(state, before, { picker, viewer }) {
  const { objects, request, answer } = state;
  if (objects !== before.objects) {
    $("options").elements.object.append(...objects.map((name) => new Option(objectLabel(name), name)));
  }
  // Only when they change, or each webcam frame would wipe what is being typed.
  if (request.options !== before.request.options) {
    for (const control of $("options").elements) control.value = request.options[control.name] ?? "";
  }
  if (answer !== before.answer) {
    const sameSource = answer.request.photo.source === before.answer?.request.photo.source;
    if (!sameSource) picker.cancel();
    showPicture(answer);
    showFigures(answer);
    showViewer(viewer, answer.prediction, sameSource && Boolean(state.webcam));
  }
  const box = showsSource(state) && request.options.hand_box;
  picker.show(box ? fromOption(box, answer.prediction.camera) : null);
  $("clear-box").disabled = !box;
  $("draw-box").disabled = !showsSource(state);
  $("frame").inert = $("figures").inert = !showsSource(state);
  $("live").textContent = state.webcam ? "Stop webcam" : "Live webcam";
  $("live").classList.toggle("stop", Boolean(state.webcam));
  document.body.classList.toggle("stale", isStale(state));
  showMessages(state);
}

function showPicture({ prediction, overlay }) {
  const { camera, others } = prediction;
  URL.revokeObjectURL($("picture").src);
  $("picture").src = URL.createObjectURL(overlay);
  $("frame").style.setProperty("--aspect", camera.width / camera.height);
  $("frame").hidden = false;
  $("invitation").hidden = true;
  const numbered = others.length ? interactions(prediction) : [];
  fill($("markers"), $("marker"), numbered.length).forEach((marker, index) => {
    // On the forearm, just past the wrist, where it hides nothing of a small hand.
    const { 0: wrist, [MIDDLE_KNUCKLE]: knuckle } = numbered[index].hand.joints_2d;
    marker.style.setProperty("--left", `${(100 * wrist[0]) / camera.width}%`);
    marker.style.setProperty("--top", `${(100 * wrist[1]) / camera.height}%`);
    marker.style.setProperty("--forearm", `${Math.atan2(wrist[1] - knuckle[1], wrist[0] - knuckle[0])}rad`);
    marker.textContent = index + 1;
  });
}

function showFigures({ request, prediction, curl }) {
  const all = interactions(prediction);
  fill($("figures"), $("card"), all.length).forEach((card, index) => {
    card.querySelector("header").hidden = all.length === 1;
    card.querySelector("h2").textContent = title(all, index);
    card.querySelector("button").hidden = index === 0;
    card.querySelector("button").textContent = `Make hand ${index + 1} the main one`;
    const pairs = figures(all[index], prediction.camera, index ? {} : request.options).map(([name, value]) => {
      const pair = element("div");
      pair.append(element("dt", name), element("dd", value));
      return pair;
    });
    card.querySelector("dl").replaceChildren(...pairs);
  });
  $("curl").textContent = curl;
  $("curl-note").textContent = curlNote(request.photo);
  $("result").hidden = false;
}

function curlNote({ url, unsaved }) {
  if (url) return "The same request from a shell:";
  if (unsaved) return "The same request from a shell. “Copy the curl line” also saves the picture; run it there:";
  return "The same request from a shell, in the photograph's folder:";
}

function showViewer(viewer, prediction, live) {
  if (!viewer) return;
  $("viewer-note").hidden = Boolean(prediction.hand || prediction.object);
  viewer.show(interactions(prediction), live);
}

function showMessages(state) {
  const { request, pending, answer, failure, notice, webcam } = state;
  $("status").textContent = pending && request.photo && !webcam ? "Working…" : notice;
  const askedForKey = !$("key-form").hidden;
  $("failure").hidden = !failure;
  $("key-form").hidden = failure?.error.status !== 401;
  if (!failure) return;
  $("error").textContent = failure.error.message;
  $("earlier").hidden = !answer;
  $("retry").hidden = !failure.retry || NO_RETRY.includes(failure.error.status);
  $("dismiss").hidden = isStale(state);
  if (!$("key-form").hidden && !askedForKey) $("key").select();
}

/** Give `list` `count` copies of `template`. They are kept between answers, and so are a click and the focus. */
function fill(list, template, count) {
  while (list.children.length > count) list.lastElementChild.remove();
  while (list.children.length < count) {
    const item = template.content.firstElementChild.cloneNode(true);
    item.dataset.hand = list.children.length;
    list.append(item);
  }
  return [...list.children];
}
