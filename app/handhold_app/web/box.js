// The box around a hand, drawn over the picture by pointer, touch or keyboard.
// Corners are [left, top, right, bottom], as shares of the picture; the `hand_box` option holds them in pixels.

const SMALLEST_DRAG = 8; // screen pixels on each side; anything less is a click or a slip
const FIRST_KEYBOARD_BOX = [0.35, 0.35, 0.65, 0.65];
const KEY_STEP = 0.025; // of the picture, and the least side of a box that keys can make
const JOINT_MARGIN = 0.1; // of a hand's longer side: the flesh around its joints

export const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export const clamp = (value, low = 0, high = 1) => Math.min(high, Math.max(low, value));

const sides = ({ width, height }) => [width, height, width, height];

export const toOption = (corners, camera) =>
  corners.map((share, i) => (i < 2 ? Math.floor : Math.ceil)(share * sides(camera)[i])).join(",");

export const fromOption = (text, camera) => text.split(",").map((pixels, i) => pixels / sides(camera)[i]);

/** The corners around a predicted hand. */
export function around(hand, camera) {
  const [xs, ys] = [0, 1].map((axis) => hand.joints_2d.map((joint) => joint[axis]));
  const [x0, y0, x1, y1] = [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
  const margin = JOINT_MARGIN * Math.max(x1 - x0, y1 - y0);
  return [x0 - margin, y0 - margin, x1 + margin, y1 + margin].map((pixels, i) => clamp(pixels / sides(camera)[i]));
}

export class BoxPicker {
  #frame;
  #outline;
  #armButton;
  #onPick;
  #corners = null; // of the present request
  #draft = null; // corners that are being drawn, and not yet sent
  #start = null; // where the drag began
  #armed = false;

  /** A finger scrolls the page, unless `armButton` was pressed first. `onPick` gets corners, or null to clear. */
  constructor(frame, outline, armButton, onPick) {
    [this.#frame, this.#outline, this.#armButton, this.#onPick] = [frame, outline, armButton, onPick];
    armButton.onclick = () => this.#arm(!this.#armed);
    frame.onpointerdown = (event) => {
      if (event.button !== 0 || !event.isPrimary || event.target.closest("button")) return;
      if (event.pointerType !== "mouse" && !this.#armed) return;
      this.#start = this.#place(event);
      frame.setPointerCapture(event.pointerId);
    };
    frame.onpointermove = (event) => this.#start && event.isPrimary && this.#stretch(event);
    frame.onpointerup = (event) => this.#start && event.isPrimary && this.#send();
    frame.onpointercancel = frame.onblur = () => this.cancel();
    frame.onkeydown = (event) => event.target === frame && this.#press(event);
  }

  /** Show the request's box, or none for null. */
  show(corners) {
    this.#corners = corners;
    this.#draw();
  }

  /** Give up a box that is being drawn. */
  cancel() {
    this.#start = this.#draft = null;
    this.#draw();
  }

  #arm(on) {
    this.#armed = on;
    this.#armButton.setAttribute("aria-pressed", on);
    this.#frame.classList.toggle("armed", on);
  }

  #place(event) {
    const { left, top, width, height } = this.#frame.getBoundingClientRect();
    return [clamp((event.clientX - left) / width), clamp((event.clientY - top) / height)];
  }

  #stretch(event) {
    const [[x0, y0], [x1, y1]] = [this.#start, this.#place(event)];
    const side = Math.min(Math.abs(x1 - x0) * this.#frame.clientWidth, Math.abs(y1 - y0) * this.#frame.clientHeight);
    const corners = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
    this.#draft = side >= SMALLEST_DRAG ? corners : null;
    this.#draw();
  }

  #press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in ARROWS) this.#nudge(ARROWS[event.key], event.shiftKey);
    else if (event.key === "Enter") this.#send();
    else if (event.key === "Escape") this.cancel();
    else if (event.key === "Delete" || event.key === "Backspace") {
      this.cancel();
      this.#onPick(null);
    } else return;
    event.preventDefault();
  }

  /** Move the box one step, or only its lower right corner if `resize`. */
  #nudge(direction, resize) {
    const corners = [...(this.#draft ?? this.#corners ?? FIRST_KEYBOARD_BOX)];
    direction.forEach((sign, axis) => {
      const [low, high] = [corners[axis], corners[axis + 2]];
      const step = clamp(sign * KEY_STEP, resize ? Math.min(0, low + KEY_STEP - high) : -low, 1 - high);
      corners[axis + 2] += step;
      if (!resize) corners[axis] += step;
    });
    this.#draft = corners;
    this.#draw();
  }

  #send() {
    const corners = this.#draft;
    this.cancel();
    if (!corners) return;
    this.#arm(false);
    this.#onPick(corners);
  }

  #draw() {
    const corners = this.#draft ?? this.#corners;
    this.#outline.hidden = !corners;
    this.#outline.classList.toggle("draft", Boolean(this.#draft));
    if (!corners) return;
    const [x0, y0, x1, y1] = corners;
    this.#outline.style.inset = [y0, 1 - x1, 1 - y1, x0].map((share) => `${100 * share}%`).join(" ");
  }
}
