// A connection to WS /track, with one frame under way at a time, so that each answer belongs to a known picture.
import { Refusal } from "./api.js";

const PATIENCE = 35_000; // milliseconds, a little over the server's own deadline
const STATUSES = { queue_full: 429, deadline_exceeded: 504, upload_timeout: 408, invalid_option: 422 };
const CLOSED = "The connection to the server broke off. Check that it is still running, then try again.";

export class Stream {
  #socket;
  #opened;
  #waiter = null; // { resolve, reject } of the frame under way
  #failure = null; // what ended the stream

  constructor(options, key) {
    const url = new URL(`track?${new URLSearchParams(options)}`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    // A browser can set no header here, so the key goes as a subprotocol, in base64url.
    const base64 = btoa(String.fromCharCode(...new TextEncoder().encode(key)));
    const encoded = base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
    this.#socket = new WebSocket(url, key ? ["handhold", `key.${encoded}`] : []);
    this.options = options;
    this.#opened = new Promise((resolve) => {
      this.#socket.onopen = resolve;
      this.#socket.onclose = () => resolve(this.#end(new Refusal(CLOSED, 0)));
    });
    this.#socket.onmessage = ({ data }) => {
      const answer = JSON.parse(data);
      if (!answer.error) return this.#waiter?.resolve(answer);
      const refusal = new Refusal(answer.error.message, STATUSES[answer.error.code] ?? 500);
      if ("frame" in answer) this.#waiter?.reject(refusal);
      else this.#end(refusal);
    };
  }

  /** The prediction for the next frame, which is a Blob. */
  async track(frame) {
    await this.#opened;
    if (this.#failure) throw this.#failure;
    const timer = setTimeout(() => this.#end(new Refusal(CLOSED, 0)), PATIENCE);
    this.#socket.send(frame);
    return new Promise((resolve, reject) => (this.#waiter = { resolve, reject })).finally(() => clearTimeout(timer));
  }

  close() {
    this.#socket.close();
  }

  #end(refusal) {
    this.#failure ??= refusal;
    this.#waiter?.reject(this.#failure);
  }
}
