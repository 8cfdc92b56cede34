// A box that the user drags over the picture.

const SMALLEST = 8; // screen pixels; a shorter drag is a click, which clears the box

export class BoxPicker {
  #corners = null; // left, top, right, bottom, as shares of the picture
  #outline;

  constructor(frame, outline, onChange) {
    this.#outline = outline;
    let start = null;
    const place = (event) => {
      const { left, top, width, height } = frame.getBoundingClientRect();
      return [(event.clientX - left) / width, (event.clientY - top) / height].map((v) => Math.min(1, Math.max(0, v)));
    };
    const stretch = (event) => {
      const [[x0, y0], [x1, y1]] = [start, place(event)];
      const large = Math.min(Math.abs(x1 - x0) * frame.clientWidth, Math.abs(y1 - y0) * frame.clientHeight) >= SMALLEST;
      this.#set(large ? [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)] : null);
    };
    frame.onpointerdown = (event) => {
      if (event.button !== 0) return;
      start = place(event);
      frame.setPointerCapture(event.pointerId);
    };
    frame.onpointermove = (event) => start && stretch(event);
    frame.onpointerup = (event) => start && stretch(event);
    frame.onlostpointercapture = () => {
      start = null;
      onChange();
    };
  }

  clear() {
    this.#set(null);
  }

  /** The `box` option for a picture of this size, or "" without a box. */
  option(width, height) {
    if (!this.#corners) return "";
    const [x0, y0, x1, y1] = this.#corners;
    return [Math.floor(x0 * width), Math.floor(y0 * height), Math.ceil(x1 * width), Math.ceil(y1 * height)].join(",");
  }

  #set(corners) {
    this.#corners = corners;
    this.#outline.hidden = !corners;
    if (!corners) return;
    const [x0, y0, x1, y1] = corners;
    this.#outline.style.inset = [y0, 1 - x1, 1 - y1, x0].map((share) => `${100 * share}%`).join(" ");
  }
}
