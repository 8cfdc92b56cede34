// Requests to the server that served this page. Addresses are relative, so the page works behind a path prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export class Api {
  key = "";

  async objects() {
    return (await (await this.#request("objects")).json()).objects.map((object) => object.name);
  }

  /** The response for an image file, in the given format. */
  predict(file, options, format, signal) {
    return this.#request(`predict?${new URLSearchParams({ ...options, format })}`, { method: "POST", body: file, signal });
  }

  /** The shell command that makes the same request. The key stays out of it. */
  curl(file, options) {
    const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    const url = new URL("predict", location.href);
    url.search = String(new URLSearchParams(options)).replaceAll("%2C", ",");
    const key = this.key ? ' -H "Authorization: Bearer $HANDHOLD_API_KEY"' : "";
    return `curl${key} --data-binary ${quote(`@${file.name}`)} ${quote(url.href)}`;
  }

  async #request(path, init) {
    // A header holds bytes, and the server reads them as UTF-8.
    const key = String.fromCharCode(...new TextEncoder().encode(this.key));
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const response = await fetch(path, { ...init, headers }).catch(() => {
      throw new Refusal("The server did not answer. Check that it is still running, then try again.", 0);
    });
    if (response.ok) return response;
    if (response.status === 401) throw new Refusal("This server needs an API key. Enter a valid one below.", 401);
    const body = await response.json().catch(() => null);
    throw new Refusal(body?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
  }
}
