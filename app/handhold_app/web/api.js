// Requests to the server that served this page. Addresses are relative, so the page works behind a path prefix.

const PATIENCE = 35; // seconds, a little over the server's own deadline
const SLOWEST_UPLOAD = 50_000; // bytes a second; the time for an upload at this rate is added to the patience

export class Refusal extends Error {
  /** `status` is the HTTP status, or 0 if there was no answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export class Api {
  key = "";

  async objects(signal) {
    const { objects } = JSON.parse(await (await this.#fetch("objects", { signal })).text());
    return objects.map((object) => object.name);
  }

  /** The answer to a request in the given format, as a Blob. */
  async predict({ photo, options }, format, signal) {
    const path = `predict?${new URLSearchParams({ ...options, format })}`;
    return this.#fetch(path, { method: "POST", body: await photo.bytes(), signal });
  }

  /** The shell command that makes the same request. The key stays out of it. */
  curl({ photo, options }) {
    const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    const url = new URL("predict", location.href);
    url.search = String(new URLSearchParams(options)).replaceAll("%2C", ",");
    const key = this.key ? ' -H "Authorization: Bearer $HANDHOLD_API_KEY"' : "";
    const post = (file) => `curl${key} --data-binary ${file} ${quote(url.href)}`;
    return photo.url ? `curl -sS ${quote(photo.url)} | ${post("@-")}` : post(quote(`@${photo.name}`));
  }

  async #fetch(path, { signal, ...init }) {
    // A header holds bytes, and the server reads them as UTF-8.
    const key = String.fromCharCode(...new TextEncoder().encode(this.key));
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const seconds = Math.round(PATIENCE + (init.body?.size ?? 0) / SLOWEST_UPLOAD);
    const timeout = AbortSignal.timeout(1000 * seconds);
    let response, body;
    try {
      response = await fetch(path, { ...init, headers, signal: AbortSignal.any([timeout, signal].filter(Boolean)) });
      body = await response.blob();
    } catch {
      const within = timeout.aborted ? ` within ${seconds} seconds` : "";
      throw new Refusal(`The server did not answer${within}. Check that it is still running, then try again.`, 0);
    }
    if (response.ok) return body;
    throw new Refusal(await this.#reason(response.status, body), response.status);
  }

  async #reason(status, body) {
    if (status === 401) return this.key ? "The server refused that API key." : "This server needs an API key.";
    const refusal = await body.text().then(JSON.parse).catch(() => null);
    return refusal?.error?.message ?? `The server answered with status ${status}.`;
  }
}
