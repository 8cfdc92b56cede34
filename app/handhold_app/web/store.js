// The page's one state, and every way in which it changes. The page is drawn from it and from nothing else.
//
// A request is { photo, options } and is never changed. The picture, the 3D view, the figures, the downloads and the
// curl line all come from `state.answer`, which holds its own request, so they cannot disagree.
import { drawOverlay } from "./overlay.js";
import { Photo } from "./photo.js";
import { Stream } from "./stream.js";
import { Webcam } from "./webcam.js";

const PASSING = [408, 429, 504]; // statuses after which the webcam goes on
const BUSY_PAUSE = 1000; // milliseconds before the webcam's next frame
const NOTICE_LIFETIME = 8000; // milliseconds

export class Store {
  state = {
    objects: null, // the names that the server knows
    request: { photo: null, options: {} }, // what the controls show
    pending: false, // whether the request is under way
    answer: null, // the last that came: { request, prediction, json, overlay, curl }; a webcam's is `tracked`
    failure: null, // { error, retry }; `retry` repeats what failed, if that can help
    notice: "",
    webcam: null,
  };
  #api;
  #render;
  #controller = new AbortController();
  #work = Promise.resolve();
  #noticeTimer;

  constructor(api, render) {
    this.#api = api;
    this.#render = render;
  }

  start() {
    this.#ask(this.state.request);
  }

  open(photo) {
    this.#releaseWebcam();
    this.#ask(this.#requestFor(photo));
  }

  /** Change some options of the present photograph. An empty value removes one. */
  edit(changes) {
    const { photo, options } = this.state.request;
    const edited = Object.fromEntries(Object.entries({ ...options, ...changes }).filter(([, value]) => value.trim()));
    if (sameOptions(edited, options)) return;
    if (this.state.webcam) this.#update({ request: { photo, options: edited } });
    else this.#ask({ photo, options: edited });
  }

  /** Make the hand in `box` the main one. The side and the object that were named were another hand's. */
  pickHand(box) {
    this.edit({ hand_box: box, hand: "", object: "" });
  }

  useKey(key) {
    this.#api.key = key;
    this.state.failure?.retry?.();
  }

  /** Run `action` on the answer that the page goes on to show. It may return a notice. */
  async withAnswer(action) {
    this.stopWebcam();
    this.dismiss();
    await this.#settled();
    try {
      const notice = await action(this.state.answer);
      if (notice) this.#notify(notice);
    } catch (error) {
      this.fail(error, () => this.withAnswer(action));
    }
  }

  fail(error, retry = null) {
    this.#update({ failure: { error, retry }, notice: "" });
  }

  /** A failure stays for as long as it explains why the answer is out of date. */
  dismiss() {
    if (!isStale(this.state)) this.#update({ failure: null });
  }

  async runWebcam() {
    const webcam = new Webcam();
    const running = () => this.state.webcam === webcam;
    let stream = null;
    this.#controller.abort();
    this.#update({ webcam, pending: false, failure: null, notice: "" });
    try {
      const objects = await this.#api.objects(); // A refused key shows here; a WebSocket would not say why it failed.
      this.#update({ objects: this.state.objects ?? objects });
      if (running()) await webcam.start();
      while (running()) {
        const photo = Photo.unsaved(await webcam.frame(), "webcam", webcam);
        if (!running()) break;
        const request = this.#requestFor(photo);
        if (!stream || !sameOptions(stream.options, request.options)) {
          stream?.close();
          stream = new Stream(request.options, this.#api.key);
        }
        try {
          await this.#track(stream, request, running);
        } catch (error) {
          if (!running() || !PASSING.includes(error.status)) throw error;
          this.fail(error);
          stream = stream.close();
          await new Promise((resolve) => setTimeout(resolve, BUSY_PAUSE));
        }
        await new Promise(requestAnimationFrame); // A hidden tab sends nothing.
      }
    } catch (error) {
      if (!running()) return;
      this.#releaseWebcam();
      this.fail(error, () => this.runWebcam());
    } finally {
      webcam.stop();
      stream?.close();
    }
  }

  /** Show the answer to one frame. A box picks a hand in a stream's first frame, and has then done its work. */
  async #track(stream, { photo, options }, running) {
    const frame = await photo.bytes();
    const prediction = await stream.track(frame);
    const overlay = await drawOverlay(frame, prediction);
    if (!running()) return;
    const { hand_box, ...rest } = options;
    const request = { photo, options: (stream.options = hand_box ? rest : options) };
    const latest = this.#requestFor(photo); // The user may have changed an option meanwhile.
    const answer = { request, prediction, overlay, curl: this.#api.curl(request), tracked: true };
    this.#update({ request: sameOptions(latest.options, options) ? request : latest, answer, failure: null });
  }

  /** Keep the frame on screen, and predict it as a photograph, which is what the downloads and the curl line give. */
  stopWebcam() {
    if (!this.state.webcam) return;
    this.#releaseWebcam();
    const { answer } = this.state;
    this.#ask(answer ? this.#forShownPhoto() : { ...this.state.request, photo: null });
  }

  #releaseWebcam() {
    this.state.webcam?.stop();
    this.#update({ webcam: null });
  }

  /** Options belong to the source that they were set for. Those set before any photograph go to the first. */
  #requestFor(photo) {
    const { request } = this.state;
    return { photo, options: !request.photo || request.photo.source === photo.source ? request.options : {} };
  }

  /** The request for the photograph on screen, with the latest options that were meant for it. */
  #forShownPhoto() {
    const { request, answer } = this.state;
    return showsSource(this.state) ? { photo: answer.request.photo, options: request.options } : answer.request;
  }

  /** Make `request` the present one, in place of any that is under way. */
  #ask(request) {
    this.#controller.abort();
    const { signal } = (this.#controller = new AbortController());
    const shown = this.state.answer?.tracked ? null : this.state.answer?.request;
    const answered = shown?.photo === request.photo && sameOptions(shown.options, request.options);
    this.#update({ request, pending: !answered, failure: null, notice: "" });
    if (!answered) this.#work = this.#run(request, signal);
  }

  async #run(request, signal) {
    try {
      const objects = this.state.objects ?? (await this.#api.objects(signal));
      if (!signal.aborted) this.#update({ objects });
      const answer = request.photo ? await this.#answer(request, signal) : this.state.answer;
      if (!signal.aborted) this.#update({ answer, pending: false });
    } catch (error) {
      if (signal.aborted) return;
      this.#update({ request: this.state.answer ? this.#forShownPhoto() : request, pending: false });
      this.fail(error, () => this.#ask(request));
    }
  }

  async #answer(request, signal) {
    await request.photo.bytes();
    const [json, overlay] = await Promise.all(["json", "png"].map((as) => this.#api.predict(request, as, signal)));
    return { request, prediction: JSON.parse(await json.text()), json, overlay, curl: this.#api.curl(request) };
  }

  async #settled() {
    while (this.state.pending) await this.#work;
  }

  #notify(notice) {
    clearTimeout(this.#noticeTimer);
    this.#noticeTimer = setTimeout(() => this.#update({ notice: "" }), NOTICE_LIFETIME);
    this.#update({ notice });
  }

  #update(changes) {
    const before = this.state;
    this.state = { ...before, ...changes };
    this.#render(this.state, before);
  }
}

/** Whether the picture on screen is the one that the controls refer to, or an earlier frame of its webcam. */
export const showsSource = ({ request, answer }) => !!answer && answer.request.photo.source === request.photo.source;

/** Whether the answer on screen is for other options or another photograph than the controls show. */
export const isStale = (state) =>
  !!state.answer && !(showsSource(state) && sameOptions(state.answer.request.options, state.request.options));

const sameOptions = (a, b) => Object.keys({ ...a, ...b }).every((name) => a[name] === b[name]);
